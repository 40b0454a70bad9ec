"""The `env` section of a config."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EnvOptions:
    name: str = ""  # empty for search QA
    memory: str = "reflections"
    eval_tasks: int = 128
