"""Agents, their tools and prompts, and the record of what they did. No JAX. See docs/extending.md."""
