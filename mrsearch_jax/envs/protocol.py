"""What a game must offer. examples/combination_lock.py is a small one."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

from mrsearch_jax.errors import UserError

FIRST_HELD_OUT = 1_000_000_000  # training tasks are numbered from 0, and held-out ones from here
WIN = 10.0


@dataclass(frozen=True)
class Step:
    """An environment's reply to an action."""

    observation: str
    reward: float = 0.0
    done: bool = False
    success: bool = False  # this ends the episode too
    valid: bool = True  # False if the action could not be read; a bad move that can be read is valid
    anchor: str | None = None  # names the state for GiGPO, where the observation does not


class Environment(Protocol):
    """Each rollout has an instance of its own, made with `env.options` as keywords and called on worker threads.

    For a warm start it also needs `teach(endings: list[str], rng: random.Random) -> str`, a scripted next action.
    `endings` has the last action of each earlier episode that the model is reminded of.

    If it has a `close()`, that is called once, when the instance is no longer needed. Any method may be async.

    Two attributes are optional. `choices` lists the actions that are possible now, for a prompt's `{choices}`.
    `needs_processes = True` puts the instances in worker processes, where each is reused for later rollouts.
    """

    @property
    def rules(self) -> str:
        """Returns what the model is told of the game, and of how to write an action."""

    def reset(self, task: int) -> str:
        """Starts an episode and returns its first observation. A number always means one task, hidden parts too."""

    def step(self, action: str) -> Step:
        """Takes what the model wrote between the tags, or "". It is never called once the episode is over."""


def belongs(content: str, task: int) -> bool:
    """Returns whether `task` may use a level or a product, given as text. A fifth of them are for held-out tasks alone.

    Different task numbers are not enough to keep the sets apart, since on a small board they often give one level.
    """
    digest = int.from_bytes(hashlib.sha256(content.encode()).digest()[:8])
    is_held_out = digest % 5 == 0
    return is_held_out == (task >= FIRST_HELD_OUT)


def check_whole(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise UserError(f"the environment's option {name} must be a whole number from {low} to {high}, not {value!r}")


def check_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UserError(f"the environment's option {name} must be true or false, not {value!r}")
