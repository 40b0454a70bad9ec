"""What is learnt: each task gives questions, an agent and a teacher. No JAX."""

from mrsearch_jax.config.fields import AnyConfig
from mrsearch_jax.tasks.task import Task


def make_task(config: AnyConfig) -> Task:
    from mrsearch_jax.tasks import games, search

    return (games.GameTask if config.env.name else search.SearchTask)(config)
