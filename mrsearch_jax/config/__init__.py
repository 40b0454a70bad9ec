"""Every config field, and how a config is found, changed and checked. No JAX."""

from mrsearch_jax.config.fields import default_config
from mrsearch_jax.config.loading import load_config

__all__ = ["default_config", "load_config"]
