"""Which checkpoint is the best by `config.keep_best`. The rows of metrics decide, so nothing else is stored."""

import re
from collections.abc import Collection, Sequence

from mrsearch_jax.errors import UserError
from mrsearch_jax.workdir.formats import Row


def best_step(rows: Sequence[Row], keep_best: str, steps: Collection[int]) -> int | None:
    """Returns the best of `steps`. A minus before the metric's name asks for its lowest. A tie goes to the earliest."""
    name = keep_best.removeprefix("-")
    sign = -1 if keep_best.startswith("-") else 1
    scored = [row for row in rows if row["step"] in steps and row.get(name) is not None]
    return max(scored, key=lambda row: sign * row[name])["step"] if scored else None


def best_steps(rows: Sequence[Row], keep_best: str, steps: Collection[int]) -> set[int]:
    """Returns the best step under the present evaluation, and under each earlier one."""
    evaluations = {found[0] for row in rows for name in row if (found := re.match(r"eval(-until-\d+)?/", name))}
    found_steps = (best_step(rows, keep_best.replace("eval/", prefix, 1), steps) for prefix in evaluations)
    return {step for step in found_steps if step is not None}


def check_reported(rows: Sequence[Row], keep_best: str) -> None:
    names = {name for row in rows for name in row if name.startswith("eval/")}
    has_scores = names != {"eval/left_out_share"}  # that is all that an evaluation has if its tools mostly failed
    if has_scores and keep_best.removeprefix("-") not in names:
        raise UserError(f"config.keep_best is {keep_best!r}, but the evaluation reports {', '.join(sorted(names))}")
