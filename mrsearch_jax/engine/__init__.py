"""The token machine: slots and pages on the device, and their scheduling on the host. It knows nothing of search."""
