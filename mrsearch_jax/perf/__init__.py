"""`mrsearch plan`, `check` and `bench`: whether a step fits a machine, works there, and how long it takes."""
