"""Many runs at once: sweeps, comparisons and the papers' tables. See docs/reproducing.md. No JAX in this process."""

from mrsearch_jax.experiments.comparison import compare
from mrsearch_jax.experiments.plots import plot_sweep, plot_tokens
from mrsearch_jax.experiments.runner import Result, Run, run_all, sweep

__all__ = ["Result", "Run", "compare", "plot_sweep", "plot_tokens", "run_all", "sweep"]
