"""The `env` section of a config."""

import json
import re
from dataclasses import dataclass
from typing import Any

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.templates import check_placeholders
from mrsearch_jax.schema import EVALUATION, ROLLOUTS, SPEED, TRAINING, WARM_START, Section, field

GAMES = ("sokoban", "minesweeper", "guess", "webshop", "alfworld")
MEMORY_MODES = ("reflections", "history", "both", "none")
MAX_TASKS = 1_000_000
_PLACEHOLDERS = {
    "prompt_play": ("observation", "memory", "history", "choices"),
    "prompt_reflect": ("observation", "outcome", "history"),
    "prompt_turn": ("number", "action", "observation"),
    "prompt_memory": ("number", "outcome", "history", "remark"),
    "prompt_remark": ("remark",),
    "prompt_retry": ("number",),
}


@dataclass(frozen=True)
class EnvOptions(Section):
    """The game that LaMer plays, and its prompts. docs/games.md describes the games."""

    name: Any = field("", "A game, or your own class. Empty means search.", parts=("", *GAMES), affects=ROLLOUTS)
    options: str = field("", "Keywords of the game's class, as in `size=6,mines=3`.", affects=ROLLOUTS)
    harder: str = field(
        "",
        "Changes to the options, each a further data set, as in `mines=4;size=8,mines=6`.",
        recorded=True,
        affects=EVALUATION,
    )
    train_tasks: int = field(65_536, "The number of training tasks.", ge=1, le=MAX_TASKS, affects=WARM_START | TRAINING)
    eval_tasks: int = field(
        128, "The tasks of each data set. 0 means no evaluation.", le=MAX_TASKS, recorded=True, affects=EVALUATION
    )
    sparse_rewards: bool = field(
        False, "Give 10 for a win and nothing else, whatever the game gives.", affects=ROLLOUTS
    )
    processes: int = field(
        0,
        "The worker processes for the game. 0 means threads, or one for each core if the game `needs_processes`.",
        le=1024,
        affects=SPEED,
    )
    catalogue: str = field(
        "", "WebShop's product file, or the folder of ALFWorld's games.", file=True, affects=ROLLOUTS
    )
    attributes: str = field(
        "",
        "WebShop's attribute file. Empty takes the `items_ins_v2` file beside the catalogue.",
        file=True,
        affects=ROLLOUTS,
    )
    memory: str = field(
        "reflections", "What a prompt keeps of earlier episodes.", choices=MEMORY_MODES, affects=ROLLOUTS
    )
    history_turns: int = field(
        7, "How many of an episode's last turns a prompt shows.", ge=1, le=MAX_TASKS, affects=ROLLOUTS
    )
    whole_observations: int = field(
        2, "How many of those keep their whole observation.", ge=1, le=MAX_TASKS, affects=ROLLOUTS
    )
    cut_characters: int = field(0, "The characters that the other turns keep of theirs.", affects=ROLLOUTS)
    prompt_play: str = field(
        "{rules}\n\nThis is how the task starts:\n{start}\n{memory}{history}\n"
        "Reason step by step about where things stand. Then write your next action between <action> and </action>.",
        "The prompt for an action.",
        affects=ROLLOUTS,
    )
    prompt_reflect: str = field(
        "{rules}\n\nThis is how the task starts:\n{start}\n\nHere is an attempt that you made.{outcome}\n{history}\n"
        "You will try again from the same start. Work out what this attempt taught you about the task, and where it "
        "could have gone better. End with a short plan for the next attempt, between <remark> and </remark>.",
        "The prompt for a reflection.",
        affects=ROLLOUTS,
    )
    prompt_turn: str = field(
        "\nAction {number}: {action}\n{observation}\n", "Each turn of a `{history}`.", affects=ROLLOUTS
    )
    prompt_memory: str = field(
        "\nAttempt {number} is over.{outcome}\n{history}{remark}", "Each episode of `{memory}`.", affects=ROLLOUTS
    )
    prompt_remark: str = field("\nYour note after it: {remark}\n", "The `{remark}` after an episode.", affects=ROLLOUTS)
    prompt_retry: str = field(
        "\nYou are now on attempt {number}, from the same start.\n", "The end of `{memory}`.", affects=ROLLOUTS
    )
    prompt_won: str = field(" It succeeded.", "The `{outcome}` of a win, if it is revealed.", affects=ROLLOUTS)
    prompt_lost: str = field(" It failed.", "The `{outcome}` of a loss.", affects=ROLLOUTS)

    def __post_init__(self) -> None:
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
