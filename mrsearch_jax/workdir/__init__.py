"""What runs and evaluations store: formats, logs, scores, checkpoints, and the lease on a folder."""
