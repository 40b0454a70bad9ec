"""`mrsearch plan` and `bench`: whether a step fits a TPU slice, and where its time goes."""
