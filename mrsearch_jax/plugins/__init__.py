"""The seams: how a config names a part, and how a user's part is run, checked and recognised. No JAX."""
