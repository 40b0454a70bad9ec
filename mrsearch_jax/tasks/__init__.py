"""What is learnt: each task gives questions, an agent and a teacher. No JAX."""

from ml_collections import ConfigDict

from mrsearch_jax.tasks.task import Task


def make_task(config: ConfigDict) -> Task:
    from mrsearch_jax.tasks import games, search

    return games.GameTask(config) if config.env.name else search.SearchTask(config)
