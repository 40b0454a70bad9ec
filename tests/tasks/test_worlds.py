"""The worlds' derivations hold: scripted policies earn exactly what tasks/fork.py and tasks/doors.py say."""

import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest

from mrsearch_jax import Trainer, UserError, load_config
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.tasks import doors, fork, make_task


class Leaning(random.Random):
    """Makes a teacher take one road, and always move on."""

    def __init__(self, road=""):
        super().__init__(0)
        self.road = road

    def choice(self, roads):
        return self.road

    def randrange(self, count):
        return 0

    def random(self):
        return 0.0


def mean_rewards(config, rng, home):
    """By episode, with the real agent and index."""
    task = make_task(config)
    with task.opened(home):
        chat = Chat(tiny_card(task.vocabulary()).tokenizer)
        spec = task.rollout_spec(chat, "training")

        def write(play, request):
            return Call.of(request, chat.encode(task.world.teacher(play, ("search", "answer"), rng)))

        played = [scripted(spec, question, write) for question in task.world.test]
    assert not {question.id for question in task.world.train} & {question.id for question in task.world.test}
    return np.mean([[episode.reward for episode in trajectory.episodes] for trajectory in played], axis=0)


@pytest.mark.parametrize("share", [0.15, 0.45])
def test_the_rumour_earns_p_twice_and_the_file_nothing_and_then_one(share, tmp_path):
    config = load_config("fork", [f"--config.options.rumour={share}"])
    np.testing.assert_allclose(mean_rewards(config, Leaning("rumour"), tmp_path), [share, share], atol=1 / 192)
    assert mean_rewards(config, Leaning("file"), tmp_path).tolist() == [0, 1]


def test_a_rumour_that_is_no_probability_is_refused():
    with pytest.raises(UserError, match="rumour must be a probability"):
        fork.make({"rumour": 1.5})


def test_each_further_door_adds_a_sixth(tmp_path):
    rewards = mean_rewards(load_config("doors", {"episodes": 7}), Leaning(), tmp_path)
    np.testing.assert_allclose(rewards, np.minimum(np.arange(1, 8) / len(doors.DOORS), 1))


def train_on_both_sides():
    with Trainer(load_config("fork", {"gamma": 0.45, "steps": 40})) as start:
        return [start.fork({"options.rumour": share}).train()[-1] for share in (0.15, 0.45)]


@pytest.mark.long
def test_rl_explores_on_the_derived_side_of_the_boundary_only():
    """In a process of its own, since it runs for long enough to repay optimised code."""
    fast = {"XLA_FLAGS": os.environ["XLA_FLAGS"].replace("level=0", "level=1")}
    environment = os.environ | fast | {"JAX_NUM_CPU_DEVICES": "1", "PJRT_NPROC": "2"}
    low, high = json.loads(subprocess.check_output([sys.executable, __file__], env=environment, timeout=900))
    assert low["eval/em_episode_1"] < 0.1 and low["eval/em_episode_2"] > 0.75
    assert high["eval/em_episode_1"] > 0.3 and high["eval/em_episode_2"] < 0.6


if __name__ == "__main__":
    print(json.dumps(train_on_both_sides()))
