"""Other people's environments: anything with Gymnasium's `reset` and `step` on text, such as TextArena's games.

mrsearch train --config=minesweeper --workdir=runs/guess --config.env.harder= \
    --config.env.name=examples/gymnasium_games.py:TextArenaGame --config.env.options=game=GuessTheNumber-v0
"""

from mrsearch_jax.envs import Step


class FromGymnasium:
    """Subclass it, and give `__init__` your environment. An episode is won if it terminates with a reward of `win`."""

    needs_processes = True  # such libraries often seed the global generator, which threads would share

    def __init__(self, env, rules="Play the game that is described below.", win=1.0):
        self.env = env
        self.rules = rules
        self.win = win

    def reset(self, task):
        observation, _ = self.env.reset(seed=task)  # the trainer checks that two resets of a task agree
        return str(observation)

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        won = bool(terminated and reward >= self.win)
        return Step(str(observation), float(reward), done=bool(terminated or truncated), success=won)

    def close(self):
        if hasattr(self.env, "close"):
            self.env.close()


class TextArenaAsGymnasium:
    """TextArena's games have several players, so its calls differ a little from Gymnasium's."""

    def __init__(self, game):
        import textarena

        self.env = textarena.make(f"{game}-raw")  # without wrappers, which would repeat the history

    def reset(self, seed):
        self.env.reset(num_players=1, seed=seed)
        return self.news(), {}

    def step(self, action):
        done, info = self.env.step(action)
        news = self.news()
        rewards, _ = self.env.close() if done else ({0: 0.0}, None)
        return news or "The game is over.", rewards[0], done, False, info

    def news(self):
        _, messages = self.env.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender != 0)  # player 0 is the model


class TextArenaGame(FromGymnasium):
    def __init__(self, game="GuessTheNumber-v0"):
        super().__init__(TextArenaAsGymnasium(game))
