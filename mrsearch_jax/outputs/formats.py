"""The JSON files of runs and evaluations. Later releases must go on reading them."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.data import Question
from mrsearch_jax.errors import UserError
from mrsearch_jax.outputs.files import PathLike, as_path

FORMAT = 1  # of results.json and the trajectories beside it


def questions_digest(questions: Sequence[Question]) -> str:
    """How run.json records questions: by content, since their files may move."""
    content = json.dumps([(question.question, question.golden_answers) for question in questions])
    return f"{len(questions)}, {hashlib.sha256(content.encode()).hexdigest()[:16]}"


def json_lines(trajectories: Iterable[Trajectory], **fields: Any) -> str:
    return "".join(json.dumps(fields | dataclasses.asdict(t) | {"answer": t.answer}) + "\n" for t in trajectories)


def read_trajectories(path: PathLike) -> Iterator[tuple[str, Trajectory]]:
    """Each with its data set's name, which is empty in a training log."""
    with as_path(path).open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                stored = json.loads(line)
                yield stored.get("dataset", ""), Trajectory.from_json(stored)
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
                raise UserError(f"{path}, line {number}: this is not a trajectory: {error!r:.200}") from error


def read_results(folder: PathLike) -> dict[str, Any]:
    path = as_path(folder) / "results.json"
    if not path.exists():
        raise UserError(f"{folder} has no results.json: name the --out folder of a finished `mrsearch eval`")
    try:
        results = json.loads(path.read_bytes())
        if results["format"] != FORMAT:
            raise UserError(f"{path} has format {results['format']}, and this release reads {FORMAT}: upgrade")
        return {"format": FORMAT, "datasets": dict(results["datasets"]), "settings": dict(results["settings"])}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error!r:.200}") from error
