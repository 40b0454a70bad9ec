"""What a config's files and import paths hold, read once for a run."""

from collections.abc import Sequence
from typing import NamedTuple

from mrsearch_jax.config.fields import Config
from mrsearch_jax.config.fingerprint import fingerprint
from mrsearch_jax.data import Question
from mrsearch_jax.evaluate.scoring import check_same_job
from mrsearch_jax.runtime import multihost
from mrsearch_jax.step.parts import TracedParts
from mrsearch_jax.tasks import make_task
from mrsearch_jax.tasks.task import Task
from mrsearch_jax.workdir.formats import questions_digest
from mrsearch_jax.workdir.identity import Identity


class Inputs(NamedTuple):
    task: Task
    traced_parts: TracedParts
    questions: Sequence[Question]
    held_out: dict[str, list[Question]]
    identity: Identity


def read_inputs(config: Config) -> Inputs:
    """Reads the questions and loads the user's parts, and checks that every host has found the same."""
    task, traced_parts = make_task(config), TracedParts(config)
    questions, held_out = task.training_questions(), task.held_out(config.data.eval_limit)
    parts = {field: part for field, part in (task.parts() | traced_parts.by_field).items() if not part.built_in}
    inputs = {"training questions": questions_digest(questions)}
    identity = Identity(config, inputs, parts, {name: questions_digest(each) for name, each in held_out.items()})
    check_same_job(config, held_out)
    if multihost.count() > 1:
        code = {f"the code of {field}": fingerprint(part.value, values=False).digest for field, part in parts.items()}
        multihost.check_same(inputs | code)
    return Inputs(task, traced_parts, questions, held_out, identity)
