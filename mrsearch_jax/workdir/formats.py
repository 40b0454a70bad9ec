"""The JSON files of runs and evaluations. Later releases must go on reading them."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.data import Question
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import PathLike, as_path, reachable
from mrsearch_jax.workdir.scores import final_scores

RUN_FORMAT = 5  # of run.json and the workdir around it
RESULTS_FORMAT = 1  # of results.json and the trajectories beside it

Row = dict[str, Any]  # one step's metrics


def is_evaluated(row: Row) -> bool:
    """Returns whether the row has the figures of an evaluation. Which ones it has depends on the questions."""
    return any(name.startswith("eval/") for name in row)


def read_run(workdir: PathLike) -> dict[str, Any]:
    """Returns run.json. It has the `config`, and the `inputs` that its files and servers held; others may be absent."""
    run = read_sections(as_path(workdir) / "run.json", RUN_FORMAT, "config", "inputs")
    return {"checksums_from": math.inf if run["format"] == 1 else 0} | run


def read_results(folder: PathLike) -> dict[str, Any]:
    """Returns an evaluation's scores, under `datasets`, and its `settings`."""
    path = reachable(folder) / "results.json"
    if not path.exists():
        raise UserError(f"{folder} has no results.json: name the --out folder of a finished `mrsearch eval`")
    return read_sections(path, RESULTS_FORMAT, "datasets", "settings")


def read_sections(path: epath.Path, known_format: int, *names: str) -> dict[str, Any]:
    """Returns a stamped JSON file, which must have an object under each of `names`."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] not in range(1, known_format + 1):
            raise UserError(f"{path} has format {stored['format']}, and this release reads {known_format}: upgrade")
        return stored | {name: dict(stored[name]) for name in names}
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error!r:.200}") from error


def read_metrics(workdir: PathLike) -> tuple[list[Row], bool]:
    """Returns the rows of metrics.jsonl, if there is one, and whether it ends in half a line, as after a kill."""
    path = as_path(workdir) / "metrics.jsonl"
    rows: list[Row] = []
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True) if path.exists() else [], 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            if not (isinstance(row["step"], int | float) and abs(row["step"]) < 2**63):
                raise ValueError("its step is not a number")
            rows.append(row)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            if not line.endswith((b"\n", b"\r")):
                return rows, True
            raise UserError(
                f"{path}, line {number}: this is not a row of metrics; mend or delete it: {error!r:.200}"
            ) from error
    return rows, False


def questions_digest(questions: Sequence[Question]) -> str:
    """Returns what run.json records of questions. They count by content, since their files may move."""
    content = json.dumps([(question.question, question.golden_answers) for question in questions])
    return f"{len(questions)}, {hashlib.sha256(content.encode()).hexdigest()[:16]}"


def metadata_digest(questions: Iterable[Question]) -> str:
    content = json.dumps([question.metadata for question in questions], default=str, skipkeys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def json_lines(trajectories: Iterable[Trajectory], **fields: Any) -> str:
    def line(trajectory: Trajectory) -> str:
        stored = fields | trajectory.to_json() | {"answer": trajectory.answer}
        if trajectory.has_gold:
            stored["em"], stored["f1"] = final_scores(trajectory)
        return json.dumps(stored) + "\n"

    return "".join(map(line, trajectories))


def read_trajectories(path: PathLike) -> Iterator[tuple[str, Trajectory]]:
    """Yields each trajectory after its data set's name, which is empty in a training log."""
    with as_path(path).open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                stored = json.loads(line)
                yield stored.get("dataset", ""), Trajectory.from_json(stored)
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
                raise UserError(f"{path}, line {number}: this is not a trajectory: {error!r:.200}") from error
