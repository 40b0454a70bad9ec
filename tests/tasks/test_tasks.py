"""The search task under each variant, and under a user's own reward, played by its teacher."""

import random

import pytest

from mrsearch_jax.agents import teachers
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.config import load_config
from mrsearch_jax.config.checks import check_trainable
from mrsearch_jax.config.variants import SEARCH_VARIANTS
from mrsearch_jax.errors import UserError
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.tasks import relations as world
from mrsearch_jax.tasks.search import SearchTask

QUESTIONS = world.generate()[2][:60]


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    home = tmp_path_factory.mktemp("index")
    chat = Chat(tiny_card(SearchTask(load_config("demo")).vocabulary()).tokenizer)

    def demonstrate(name, *flags):
        check_trainable(config := load_config(name, flags))
        task = SearchTask(config)
        with task.opened(home):
            player = task.rollout_spec(chat, "training")
            return player, [
                teachers.demonstrate(player, task.teacher, question, random.Random(question.id))
                for question in QUESTIONS
            ]

    return demonstrate


SHAPES = {
    "exploration": (4, 12),
    "step_level": (3, 6),
    "search_r1": (1, 3),
    "search_r1_matched": (1, 9),
    "direct": (1, 1),
}


@pytest.mark.parametrize("variant", SEARCH_VARIANTS)
def test_each_variant_has_its_episodes_and_calls(demonstrations, variant):
    player, rollouts = demonstrations(f"demo:{variant}")
    assert (player.settings.episodes, player.max_calls) == SHAPES.get(variant, (3, 9))
    assert all(calls[-1].request.episode == player.settings.episodes - 1 for calls in rollouts)
    assert max(map(len, rollouts)) <= player.max_calls
    assert (sum(calls[-1].reward for calls in rollouts) > 10) == (variant != "direct")


def test_flags_follow_the_variant_and_only_default_prompts_are_reworded():
    assert load_config("demo:search_r1", ["--config.episodes=2"]).episodes == 2
    assert load_config("demo:direct").prompts.question == "{question}"
    assert "<search>" not in load_config("paper_7b:direct").prompts.question
    with pytest.raises(UserError, match=r"no variant 'gigpo'.*search_r1"):
        load_config("demo:gigpo")


def test_a_users_reward(demonstrations, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def length(prediction, golden):\n    return len(prediction) + len(golden) / 2\n\n"
        "def silent(*_):\n    pass\n\n"
        "def broken(prediction, _):\n    return int(prediction)\n"
    )
    _, rollouts = demonstrations("demo", f"--config.reward={tmp_path}/mine.py:length")
    assert {calls[-1].reward for calls in rollouts} == {5.5}
    for name, message in {
        "mine.py:silent": "mine.py:silent broke its contract: a reward must be a finite number .*, not None",
        "mine.py:broken": r'(?s)last\):\n  File "\S+mine.py", line 8, in broken.*ValueError',
        "mine.py:absent": "no function or class named absent",
        "other.py:length": "there is no file",
    }.items():
        with pytest.raises(UserError, match=message):
            demonstrations("demo", f"--config.reward={tmp_path}/{name}")
