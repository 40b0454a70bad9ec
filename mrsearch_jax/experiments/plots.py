"""Figures of several runs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mrsearch_jax.experiments.runner import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_sweep(results: Sequence[Result], field: str = "") -> "Figure":
    """Held-out EM while training and at the end, for each value of `field`, or else for each config.

    Lines are means over seeds, and bands span the lowest and highest seed.
    """
    from matplotlib.figure import Figure

    groups: defaultdict[str, list[Result]] = defaultdict(list)
    for result in results:
        groups[str(result.run.changes[field]) if field else result.run.config.rpartition(":")[2]].append(result)
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    during, after = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for place, (label, members) in enumerate(groups.items()):
        by_step = defaultdict(list)
        for row in (row for member in members for row in member.metrics if "eval/em" in row):
            by_step[row["step"]].append(100 * row["eval/em"])
        steps, color = sorted(by_step), f"C{place}"
        low, mean, high = ([summary(by_step[step]) for step in steps] for summary in (np.min, np.mean, np.max))
        during.plot(steps, mean, color=color, marker=".", label=label)
        during.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)
        finals = [100 * member.score() for member in members]
        after.bar(place, np.mean(finals), color=color, alpha=0.5)
        after.plot(place + np.linspace(-0.2, 0.2, len(finals) + 2)[1:-1], finals, "k.")
    during.set(xlabel="RL step", ylabel="held-out EM %", ylim=(0, 104))
    during.locator_params("x", integer=True)
    during.legend(title=field or None, fontsize="small")
    after.set_xticks(range(len(groups)), groups, **{} if field else {"rotation": 20, "ha": "right"})
    after.set(xlabel=field, title="final evaluation; a dot for each seed")
    after.title.set_fontsize("medium")
    for axes in (during, after):
        axes.grid(axis="y", alpha=0.3)
    return figure
