"""A sweep's results, sorted into arms, and a table of them with intervals."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mrsearch_jax.errors import UserError
from mrsearch_jax.experiments.comparison import t_interval
from mrsearch_jax.experiments.formats import as_latex, as_markdown
from mrsearch_jax.experiments.results import Result, Run

Arms = dict[tuple[str, str], list[Result]]  # by the first factor's label and the second's, the results of the seeds

_SHARES = ("em", "f1", "judge", "success", "recall")


def arms_of(results: Sequence[Result], field: str, by: str) -> Arms:
    """Runs are one arm if they have the same label, or else if they differ only in their seeds."""
    runs = [result.run for result in results]
    for name in filter(None, (field, by)):
        if not all(name in _changes(run) for run in runs):
            raise UserError(f"not every run sets {name!r}; the first sets {', '.join(_changes(runs[0]))}")
    arms: Arms = defaultdict(list)
    for result in results:
        second = _text(_changes(result.run)[by]) if by else ""
        arms[_label(result.run, runs, field, by), second].append(result)
    return dict(arms)


def _changes(run: Run) -> dict[str, Any]:
    return {**run.changes, **run.eval_changes}


def _text(value: Any) -> str:
    return getattr(value, "__name__", None) or str(value)


def _label(run: Run, runs: Sequence[Run], field: str, by: str) -> str:
    """Returns words for all that sets `run` apart among `runs`, except its seed and its value of `by`."""
    if run.label and not field:
        return run.label
    own = _changes(run)
    peers = [_changes(other) for other in runs if other.config == run.config]
    varied = [name for name in own if name not in ("seed", field, by) and any(p.get(name) != own[name] for p in peers)]
    words = [_text(own[field])] if field else []
    if not field or len({other.config for other in runs}) > 1:
        words.append(run.config.rpartition(":")[2])
    return ", ".join([*words, *([run.label] if run.label else [f"{name}={_text(own[name])}" for name in varied])])


def scale_of(metric: str) -> int:
    """Returns 100 for a share, which is shown in percent, and else 1."""
    name = metric.rpartition("/")[2]
    if metric.startswith("failed_share/"):
        return 100
    is_own = "signal/" in metric or metric.startswith(("loss/", "calls/"))
    return 100 if not is_own and (name.partition("_")[0] in _SHARES or name.endswith("_share")) else 1


def title_of(metric: str) -> str:
    return {"eval/em": "held-out EM", "eval/reward": "held-out reward"}.get(metric, metric) + " %" * (
        scale_of(metric) == 100
    )


def default_metric(results: Sequence[Result]) -> str:
    """Returns the held-out exact match, or the held-out reward if no question has a gold answer."""
    has_gold = any("em" in scores for result in results for scores in result.datasets.values())
    return "eval/em" if has_gold else "eval/reward"


def final_value(result: Result, metric: str) -> float:
    """Returns a score of the final evaluation, such as `eval/em`, or else the metric's last logged value."""
    score = metric.removeprefix("eval/")
    if score != metric and any(isinstance(scores.get(score), int | float) for scores in result.datasets.values()):
        return scale_of(metric) * result.score(score)
    if not (values := [row[metric] for row in result.metrics if row.get(metric) is not None]):
        logged = ", ".join(sorted({name for row in result.metrics for name in row}))
        raise UserError(f"{result.workdir} has no metric {metric!r}. It has {logged or 'none'}")
    return scale_of(metric) * values[-1]


class SweepTable(NamedTuple):
    markdown: str
    latex: str

    def _repr_markdown_(self) -> str:
        return self.markdown


def sweep_table(results: Sequence[Result], field: str = "", by: str = "", metric: str = "") -> SweepTable:
    """Returns the final `metric`, with a row for each value of `field` and a column for each value of `by`."""
    arms = arms_of(results, field, by)
    metric = metric or default_metric(results)
    digits = 1 if scale_of(metric) == 100 else 3

    def cell(seeds: Sequence[Result]) -> str:
        values = np.array([final_value(result, metric) for result in seeds])
        if len(values) < 2:
            return "".join(f"{value:.{digits}f} (one seed)" for value in values)
        low, high = t_interval(values)
        return f"{values.mean():.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"

    rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*arms, strict=True))
    grid = [[field or "arm", *(f"{by} = {column}" if by else title_of(metric) for column in columns)]]
    grid += [[row, *(cell(arms.get((row, column), ())) for column in columns)] for row in rows]
    caption = f"Final {title_of(metric)}: the mean over seeds, with Student's 95% interval."
    return SweepTable(as_markdown(grid, caption), as_latex(grid, caption))
