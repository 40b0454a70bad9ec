"""Draws the metrics that show whether training is healthy, with a line for each run and their smoothed mean.

python benchmarks/health_curves.py PICTURE.png WORKDIR...

The last panel has the scores of the evaluations WORKDIR-before and WORKDIR-after.
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from mrsearch_jax.experiments import metrics_frame
from mrsearch_jax.workdir.formats import read_results

METRICS = ("reward", "entropy", "invalid_share", "grad_norm", "log_prob_gap")
SMOOTHING_STEPS = 7
EVALUATIONS = ("before", "after")

if __name__ == "__main__":
    picture, *workdirs = sys.argv[1:] if len(sys.argv) > 2 else sys.exit(__doc__)
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    *panels, held_out = figure.subplots(2, 3).flat
    for workdir in workdirs:
        rows = metrics_frame([workdir])
        for metric, axes in zip(METRICS, panels, strict=True):
            axes.plot(rows["step"], rows[metric], linewidth=1, alpha=0.5)
        scores = [100 * read_results(f"{workdir}-{when}")["mean"]["em"] for when in EVALUATIONS]
        held_out.plot([f"{when} RL" for when in EVALUATIONS], scores, "o-", label=Path(workdir).name)
    means = metrics_frame(workdirs).groupby("step")[list(METRICS)].mean()
    smoothed = means.rolling(SMOOTHING_STEPS, center=True).mean()
    for metric, axes in zip(METRICS, panels, strict=True):
        axes.plot(smoothed[metric], "k", linewidth=2)
        axes.set(title=metric, xlabel="step", ylim=(0, None))
    held_out.set(title="held-out EM, %", xmargin=0.2, ymargin=0.2)
    held_out.set_ylim(bottom=0)
    held_out.legend(loc="lower right")
    figure.savefig(picture, dpi=100)
