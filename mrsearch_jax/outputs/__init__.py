"""What runs and evaluations leave in their folders: paths, stored formats, logs and scores. No JAX."""
