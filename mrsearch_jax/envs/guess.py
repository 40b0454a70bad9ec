"""Guess one of seven numbers, once in each episode, and be told whether the secret is higher or lower.

Every first guess wins one time in seven, so only credit across episodes can prefer the middle.
"""

import random

from mrsearch_jax.envs.protocol import FIRST_HELD_OUT, WIN, Step, belongs

_CANDIDATES = 7
_DECADES = range(100, 1000, 10)
_TRAINING_DECADES = [decade for decade in _DECADES if belongs(str(decade), task=0)]
_HELD_OUT_DECADES = [decade for decade in _DECADES if decade not in _TRAINING_DECADES]


class Guess:
    """A task's range lies within a decade, as 431 to 437 does. Training shows no number of a held-out decade."""

    rules = "Guess my number, which is in this range. After a wrong guess, I say whether mine is higher or lower."

    def reset(self, task: int) -> str:
        rng = random.Random(task)
        decade = rng.choice(_HELD_OUT_DECADES if task >= FIRST_HELD_OUT else _TRAINING_DECADES)
        lowest = decade + rng.randint(0, 10 - _CANDIDATES)
        self._candidates = range(lowest, lowest + _CANDIDATES)
        self._secret = self._candidates[task % _CANDIDATES]  # in turn, so that a test has each place equally often
        return f"{self._candidates[0]}-{self._candidates[-1]}"

    def step(self, action: str) -> Step:
        if action not in map(str, self._candidates):
            return Step(" invalid", done=True, valid=False)
        if int(action) == self._secret:
            return Step(" right", reward=WIN, success=True)
        return Step(" higher" if int(action) < self._secret else " lower", done=True)

    def teach(self, endings: list[str], rng: random.Random) -> str:
        """Returns a random one of the numbers that are still possible. It never bisects on purpose."""
        possible = self._candidates
        for guess in map(int, endings):
            if guess < self._secret:
                possible = range(max(possible.start, guess + 1), possible.stop)
            elif guess > self._secret:
                possible = range(possible.start, min(possible.stop, guess))
            else:
                return str(guess)
        return str(rng.choice(possible))

    def vocabulary(self) -> list[str]:
        return [" higher", " lower", " right", " invalid"]
