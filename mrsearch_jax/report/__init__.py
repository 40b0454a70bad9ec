"""One self-contained HTML page about runs and evaluations. No JAX. See docs/report.md."""

from mrsearch_jax.report.page import write_report

__all__ = ["write_report"]
