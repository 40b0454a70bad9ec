"""Each paper's method against its control at desk scale, paired by seed, before RL and after it.

python benchmarks/controls.py FOLDER [search|lamer]

The budgets are those of the shipped configs. It prints a Markdown table, and draws FOLDER/NAME.png.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from mrsearch_jax.experiments import Run, run_all
from mrsearch_jax.experiments.comparison import t_interval

SEEDS = range(8)
SAMPLED = {"eval_sampling.temperature": 1.0, "eval_every": 0}  # a greedy score jumps when one action overtakes another
STUDIES = {
    "search": ("desk", "search_r1_matched", "mr_search"),
    "lamer": ("minesweeper_desk", "gigpo", "lamer"),
}


def scores(config: str, folder: str) -> dict[str, np.ndarray]:
    """In percent, each [before or after RL, seed]."""
    runs = [Run(config, SAMPLED | start | {"seed": seed}) for start in ({"steps": 0}, {}) for seed in SEEDS]
    results = run_all(runs, folder)
    if "pass_at" in next(iter(results[0].datasets.values())):
        found = {f"pass@{k}": [result.score("pass_at")[k - 1] for result in results] for k in (1, 3)}
    else:
        found = {"EM": [result.score() for result in results]}
    return {name: 100 * np.reshape(values, (2, -1)) for name, values in found.items()}


def cell(values: np.ndarray) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(values.mean(), *t_interval(values))


def study(name: str, folder: str) -> None:
    config, *methods = STUDIES[name]
    control, ours = (scores(f"{config}:{method}", folder) for method in methods)
    print(f"| | {' | '.join(methods)} | difference |\n|---|---|---|---|")
    figure = Figure(figsize=(4.5 * len(ours), 3.6), layout="constrained")
    for score, axes in zip(ours, figure.subplots(1, len(ours), squeeze=False)[0], strict=True):
        both = np.array([control[score], ours[score]])
        rows = {"before RL": both[:, 0], "after RL": both[:, 1], "gain from RL": both[:, 1] - both[:, 0]}
        for row, (first, second) in rows.items():
            print(f"| {score}, {row} | {cell(first)} | {cell(second)} | {cell(second - first)} |", flush=True)
        for index, method in enumerate(methods):
            axes.plot(["before RL", "after RL"], both[index], f"C{index}.-", alpha=0.6)[0].set_label(method)
        axes.set(ylabel=f"held-out {score} %", xmargin=0.2)
    figure.legend(*axes.get_legend_handles_labels(), title="a line for each seed", loc="outside upper center", ncols=2)
    figure.savefig(f"{folder}/{name}.png", dpi=100)


if __name__ == "__main__":
    folder, *names = sys.argv[1:] or sys.exit(__doc__)
    for name in names or STUDIES:
        study(name, folder)
