"""`mrsearch plan`: whether a config fits a TPU slice, found without a TPU. See docs/tpu.md."""
