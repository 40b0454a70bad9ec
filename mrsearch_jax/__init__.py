"""MR-Search in JAX: agents that answer, reflect and search again, trained in one jitted step.

docs/python.md and docs/extending.md describe these names. Each is imported when it is first used, so that the command
line starts at once, and host-side code needs no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mrsearch_jax.agents.mr_search import attempt
    from mrsearch_jax.agents.tools import JsonTool, Tool
    from mrsearch_jax.config import load_config
    from mrsearch_jax.errors import UserError
    from mrsearch_jax.evaluate.policy import load_policy
    from mrsearch_jax.runtime.parts import declare
    from mrsearch_jax.tasks.world import World
    from mrsearch_jax.train.trainer import Trainer

__version__ = "0.2.0"
__all__ = ["JsonTool", "Tool", "Trainer", "UserError", "World", "attempt", "declare", "load_config", "load_policy"]

_MODULES = {
    "JsonTool": "agents.tools",
    "Tool": "agents.tools",
    "Trainer": "train.trainer",
    "UserError": "errors",
    "World": "tasks.world",
    "attempt": "agents.mr_search",
    "declare": "runtime.parts",
    "load_config": "config",
    "load_policy": "evaluate.policy",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULES[name].startswith(("train.", "evaluate.")):
        importlib.import_module(f"{__name__}.runtime.environment").prepare_jax()
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
