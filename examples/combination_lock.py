"""A task of one's own: find a lock's number in a few guesses. What one attempt rules out helps the next."""

import random

from mrsearch_jax.envs import Step


class Lock:
    def __init__(self, highest=100):  # env.options and env.harder arrive here
        self.highest = highest
        self.rules = f"A lock opens to one number from 1 to {highest}. An action is a guess, such as 7."

    def reset(self, task):
        self.secret = random.Random(task).randint(1, self.highest)  # the same task, the same secret
        self.low, self.high = 1, self.highest
        return "The lock is shut."

    def step(self, action):
        if not action.isdecimal() or len(action) > 9:
            return Step("That is not a number.", valid=False)
        guess = int(action)
        if guess == self.secret:
            return Step("The lock opens.", reward=10.0, success=True)
        if guess < self.secret:
            self.low = max(self.low, guess + 1)
        else:
            self.high = min(self.high, guess - 1)
        # "Too low" is said in many states, so the anchor tells GiGPO which of them are the same.
        return Step("Too low." if guess < self.secret else "Too high.", anchor=f"{self.low} to {self.high}")

    def teach(self, endings, rng):  # optional: only a warm start needs it
        return str(rng.randint(self.low, self.high))
