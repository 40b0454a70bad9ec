"""MR-Search in JAX: agents that answer, reflect and search again, trained in one jitted step."""
