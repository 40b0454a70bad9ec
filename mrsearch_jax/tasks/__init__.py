"""What is learnt: each task gives questions, an agent and a teacher. No JAX."""
