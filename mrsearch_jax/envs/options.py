"""The `env` section of a config."""

import json
import re
from dataclasses import dataclass
from typing import Any

from mrsearch_jax.errors import UserError
from mrsearch_jax.templates import check_placeholders

GAMES = ("sokoban", "minesweeper", "webshop")
MEMORY_MODES = ("reflections", "history", "both", "none")
MAX_TASKS = 1_000_000
_PLACEHOLDERS = {
    "prompt_play": ("observation", "memory", "history"),
    "prompt_reflect": ("observation", "outcome", "history"),
    "prompt_turn": ("number", "action", "observation"),
    "prompt_memory": ("number", "outcome", "history", "remark"),
    "prompt_remark": ("remark",),
    "prompt_retry": ("number",),
}


@dataclass(frozen=True)
class EnvOptions:
    name: str = ""  # one of GAMES, or your class as file.py:NAME or module:NAME; empty for search QA
    options: str = ""  # keywords of the class, as in "size=6,mines=3"
    harder: str = ""  # changes to them, each a further data set to evaluate, as in "mines=4;size=8,mines=6"
    train_tasks: int = 65_536
    eval_tasks: int = 128  # of each data set; 0 means no evaluation
    sparse_rewards: bool = False  # 10 for a win and nothing else, whatever the environment gives
    catalogue: str = ""  # WebShop's product file
    attributes: str = ""  # WebShop's attribute file; empty takes the items_ins_v2 file beside the catalogue
    memory: str = "reflections"  # what a prompt keeps of earlier episodes
    history_turns: int = 7  # a prompt for an action shows so many of an episode's last turns,
    whole_observations: int = 2  # the last so many with their whole observations,
    cut_characters: int = 0  # and the others with so much of theirs
    prompt_play: str = (
        "{rules}\n\nThis is how the task starts:\n{start}\n{memory}{history}\n"
        "Reason step by step about where things stand. Then write your next action between <action> and </action>."
    )
    prompt_reflect: str = (
        "{rules}\n\nThis is how the task starts:\n{start}\n\nHere is an attempt that you made.{outcome}\n{history}\n"
        "You will try again from the same start. Work out what this attempt taught you about the task, and where it "
        "could have gone better. End with a short plan for the next attempt, between <remark> and </remark>."
    )
    prompt_turn: str = "\nAction {number}: {action}\n{observation}\n"  # each turn of a {history}
    prompt_memory: str = "\nAttempt {number} is over.{outcome}\n{history}{remark}"  # each episode of {memory}
    prompt_remark: str = "\nYour note after it: {remark}\n"
    prompt_retry: str = "\nYou are now on attempt {number}, from the same start.\n"  # ends {memory}
    prompt_won: str = " It succeeded."  # these two are the {outcome}, if it is revealed
    prompt_lost: str = " It failed."

    def __post_init__(self) -> None:
        if isinstance(self.name, str) and self.name not in ("", *GAMES) and ":" not in self.name:
            raise UserError(
                f"config.env.name must be {', '.join(GAMES)} or an import path like my_file.py:NAME, not {self.name!r}"
            )
        if self.memory not in MEMORY_MODES:
            raise UserError(f"config.env.memory must be one of {', '.join(MEMORY_MODES)}, not {self.memory!r}")
        for name, least in {"train_tasks": 1, "eval_tasks": 0, "history_turns": 1, "whole_observations": 1}.items():
            if not least <= (value := getattr(self, name)) <= MAX_TASKS:
                raise UserError(f"config.env.{name} must be between {least} and {MAX_TASKS}, not {value}")
        for name in ("prompt_play", "prompt_reflect"):
            if not re.search(r"\{(history|observation)\}", getattr(self, name)):
                raise UserError(f"config.env.{name} must contain {{history}} or {{observation}}")
        for name in (name for name in vars(self) if name.startswith("prompt_")):
            check_placeholders(f"config.env.{name}", getattr(self, name), self.placeholders(name))
        self.settings()

    @staticmethod
    def placeholders(name: str) -> tuple[str, ...]:
        return ("rules", "start", "question", *_PLACEHOLDERS.get(name, ()))  # the question is the start

    def settings(self) -> dict[str, dict[str, Any]]:
        """The class's keywords: under "" for training, and under its own text for each harder setting."""
        keywords = _keywords("options", self.options)
        changes = filter(None, map(str.strip, self.harder.split(";")))
        return {"": keywords} | {change: keywords | _keywords("harder", change) for change in changes}


def _keywords(field: str, text: str) -> dict[str, Any]:
    """A value is a JSON number, boolean, list or string, or else plain text."""
    keywords: dict[str, Any] = {}
    for pair in re.split(r",(?=\s*\w+\s*=)", text.strip(", ")) if text.strip() else []:
        name, equals, value = map(str.strip, pair.partition("="))
        if not (equals and name.isidentifier()) or name in keywords:
            raise UserError(f"config.env.{field} must be distinct NAME=VALUE pairs between commas, not {text!r}")
        try:
            keywords[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except (ValueError, RecursionError):
            keywords[name] = value
    return keywords
