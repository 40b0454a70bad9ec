"""Many runs at once: sweeps, comparisons and the papers' tables. See docs/reproducing.md."""

from mrsearch_jax.experiments.arms import sweep_table
from mrsearch_jax.experiments.comparison import compare
from mrsearch_jax.experiments.frames import metrics_frame, questions_frame, scores_frame
from mrsearch_jax.experiments.plots import plot_sweep, plot_tokens
from mrsearch_jax.experiments.results import Result, Run
from mrsearch_jax.experiments.runner import run_all, sweep

__all__ = [
    "Result",
    "Run",
    "compare",
    "metrics_frame",
    "plot_sweep",
    "plot_tokens",
    "questions_frame",
    "run_all",
    "scores_frame",
    "sweep",
    "sweep_table",
]
