"""One question, answered on the terminal."""

from pathlib import Path

from ml_collections import ConfigDict

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.cli import display
from mrsearch_jax.data import Question
from mrsearch_jax.errors import UserError
from mrsearch_jax.paths import index_home
from mrsearch_jax.trainer.setup import Setup, make_task
from mrsearch_jax.workdir.folder import Workdir


def ask(config: ConfigDict, model: str, question: str) -> Trajectory:
    """Prints each turn as it happens."""
    if not question.strip():
        raise UserError("the question is empty")
    if config.env.name:
        raise UserError(f"`ask` is for search agents, and this config plays {config.env.name}: use `eval` and `report`")
    checkpoint = Workdir.find_checkpoint(model)
    if config.agent.use_search and not config.search and not checkpoint:
        raise UserError("there is nothing to search: name an index or a server with --search")
    task = make_task(config)
    with task.opened(index_home(checkpoint[0].path) if checkpoint else Path()):
        setup = Setup.create(config, model, task)
        asked = Question("", question.strip(), ())
        setup.check_room([asked])
        agent = setup.tested_player(asked, display.turn_printer())
        with setup.sampler.stopping_on_signals():
            return setup.sampler.run(setup.model.load(), [[agent]])[0].result
