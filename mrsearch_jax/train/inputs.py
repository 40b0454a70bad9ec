"""What a config's files and import paths hold, read once for a run."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from mrsearch_jax.config.code import Code, users_values
from mrsearch_jax.config.contents import json_digest, source_digest
from mrsearch_jax.config.fields import Config, is_traces
from mrsearch_jax.config.resolver import resolve
from mrsearch_jax.data import Question
from mrsearch_jax.data.mixture import Mixture
from mrsearch_jax.endpoints.judge import JUDGE
from mrsearch_jax.endpoints.rubric import rubric_of
from mrsearch_jax.errors import UserError
from mrsearch_jax.evaluate.scoring import check_same_job
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.step.parts import TracedParts
from mrsearch_jax.tasks import make_task
from mrsearch_jax.tasks.task import Task
from mrsearch_jax.workdir.formats import metadata_digest, questions_digest
from mrsearch_jax.workdir.identity import Identity


class Inputs(NamedTuple):
    task: Task
    traced_parts: TracedParts
    users_values: dict[str, list[Any]]
    questions: Mixture
    curriculum: Part | None
    held_out: dict[str, list[Question]]
    identity: Identity


def read_inputs(config: Config) -> Inputs:
    """Reads the questions and loads the user's parts, and checks that every host has found the same."""
    values = users_values(config)
    code = Code.of(config, values)  # before any part has run
    task = make_task(config)
    traced_parts = TracedParts(config, task.max_calls(config.episodes), task.agent.needs.branches)
    curriculum = resolve("data.curriculum", config.data.curriculum, {}) if config.data.curriculum else None
    questions = task.training_questions()
    held_out = task.held_out(config.data.eval_limit)
    task.check_parts()
    if curriculum and len(questions.pools) > 1:
        raise UserError("config.data.curriculum chooses the questions, so their sources cannot have a #weight")
    if not config.env.name:
        _warn_of_overlap(questions, held_out)
        _check_keep_best(config.keep_best, held_out)

    digests = _digests(config, questions, has_users_code=bool(values))
    identity = Identity(config, digests, code, {name: _digest(config, each) for name, each in held_out.items()})
    check_same_job(config, held_out)
    if multihost.count() > 1:
        # A part's values may differ among hosts, as the address of a local server does.
        files = {f"the code of {name}": file.record()["syntax"] for name, file in code.files.items() if values}
        multihost.check_same(digests | files)
    return Inputs(task, traced_parts, values, questions, curriculum, held_out, identity)


def _digests(config: Config, questions: Mixture, has_users_code: bool) -> dict[str, str]:
    """Returns what a resume must find unchanged in the files that the config names."""
    digests = {"training questions": _digest(config, questions)}
    if len(questions.pools) > 1:
        shares = (f"{share} from {len(pool)}" for pool, share in questions.pools)
        digests["training questions"] += ", mixed as " + ", ".join(shares)
    if has_users_code and any(question.metadata for question in questions):
        # Up to format 4 this was "their metadata", read by other rules. That digest cannot be compared.
        digests["the questions' metadata"] = metadata_digest(questions)
    teacher = config.warm_start.teacher
    # A source that is gone is its own digest. A run that is past its warm start can do without its traces.
    if config.warm_start.steps and is_traces(teacher) and (traces := source_digest(teacher)) != teacher:
        digests["the warm start's traces"] = traces
    return digests


def _digest(config: Config, questions: Sequence[Question]) -> str:
    """Returns a digest of the questions and of what they are graded by: their gold answers, and any rubrics."""
    digest = questions_digest(questions)
    if config.reward == JUDGE and config.judge.rubric:
        digest += f", rubrics {json_digest([rubric_of(question, config.judge.rubric) for question in questions])}"
    return digest


def _check_keep_best(keep_best: str, held_out: dict[str, list[Question]]) -> None:
    has_gold = any(question.golden_answers for each in held_out.values() for question in each)
    if held_out and not has_gold and re.fullmatch(r"-?eval/(em|f1)(_episode_\d+)?", keep_best):
        raise UserError(f"config.keep_best is {keep_best}, but no held-out question has a gold answer: use eval/reward")


def _warn_of_overlap(questions: Mixture, held_out: dict[str, list[Question]]) -> None:
    texts = {name: {_key(question) for question in each} for name, each in held_out.items()}
    tested = set().union(*texts.values())
    trained = tested.intersection(map(_key, questions)) if tested else set()
    for name, each in held_out.items():
        if both := [question for question in each if _key(question) in trained]:
            progress.warn(
                f"{len(both)} of the {len(each)} held-out questions of {name} are also training questions, such as "
                f"{both[0].question!r:.80}, so its score is not a held-out one"
            )


def _key(question: Question) -> str:
    return question.question.casefold().strip(" ?")
