import dataclasses
import itertools
import random

import pytest

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.agents.teachers import demonstrate
from mrsearch_jax.config import load_config
from mrsearch_jax.config.loading import make_config
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.envs import Step
from mrsearch_jax.envs.options import EnvOptions
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.tasks.games import GameTask

QUESTION = Question("7", "7", ())


class Doors:
    """Any door ends the episode, and nothing but the reward tells which was right."""

    rules = "RULES"

    def __init__(self, right="door b"):
        self.right, self.over = right, True

    def reset(self, task):
        self.over = False
        return f"START {task}"

    def step(self, action):
        assert not self.over
        self.over, won = action.startswith("door"), action == self.right
        return Step(f"SAW {action}", 10 if won else -1, self.over, won, action != "gibberish", f"at {action}")


@pytest.fixture(scope="module")
def chat():
    return Chat(tiny_card([]).tokenizer)


def make_agent(chat, make=Doors, env=None, **changes):
    agent = {"max_turns": 3, "turn_tokens": 100, "separate_reflection": 1, "reveal_outcome": 1, "stop_on_success": 1}
    fields = {name: changes.pop(name, default) for name, default in (("episodes", 3), ("context_tokens", 4000))}
    config = make_config(fields | {"agent": agent | changes, "env": {"name": make, **(env or {})}})
    return GameTask(config).rollout_spec(chat, "training")


def play(agent, script):
    """A reflection gets the remark "NOTE n"; each other call takes the next action, or with None writes no tags."""
    actions = iter(script)

    def write(_, request):
        assert len(request.context) + request.max_tokens <= agent.settings.context_tokens
        if request.reflection:
            text = f"<remark>NOTE {request.episode}</remark>"
        else:
            text = "" if (action := next(actions)) is None else f"<action> {action} </action>"
        return Call.of(request, agent.chat.encode("MUSING" + text)[: request.max_tokens])

    calls = list((trajectory := scripted(agent, QUESTION, write)).turns())
    assert len(calls) <= agent.max_calls
    return trajectory, calls, [agent.chat.decode(call.context) for call in calls]


def test_a_trial_reflects_after_a_failure_and_stops_at_its_first_win(chat):
    agent = make_agent(chat)
    trajectory, calls, prompts = play(agent, [None, "gibberish", "walk", "walk", "door b"])
    assert [(c.request.episode, c.request.reflection, c.reward, c.invalid, c.solved, c.anchor) for c in calls] == [
        (0, False, -1, True, False, "START 7"),
        (0, False, -1, True, False, "at "),
        (0, False, -1, False, False, "at gibberish"),
        (1, True, 0, False, False, ""),
        (1, False, -1, False, False, "START 7"),
        (1, False, 10, False, True, "at walk"),
    ]
    assert [[turn.action for turn in episode.turns] for episode in trajectory.episodes] == [
        ["invalid", "invalid", "act"],
        ["reflect", "act", "act"],
    ]
    assert [(episode.reward, episode.success) for episode in trajectory.episodes] == [(-3, False), (9, True)]
    assert trajectory.question == Question("7", "START 7", ()) and not trajectory.overflowed
    assert calls[0].context == chat.opening(
        EnvOptions.prompt_play.format(rules="RULES", start="START 7", memory="", history="")
    )
    assert all("RULES" in prompt and "START 7" in prompt and "MUSING" not in prompt for prompt in prompts)


@pytest.mark.parametrize(
    ("memory", "remarks", "history"),
    [("reflections", True, False), ("history", False, True), ("both", True, True), ("none", False, False)],
)
def test_memory_modes(chat, memory, remarks, history):
    _, calls, prompts = play(make_agent(chat, env={"memory": memory}), ["door a", "door c", "door d"])
    assert [call.request.reflection for call in calls] == [False, True, False, True, False]
    assert [text in prompts[-1] for text in ("NOTE 1", "NOTE 2", "SAW door a", "SAW door c")] == [remarks] * 2 + [
        history
    ] * 2
    assert (prompts[-1] == prompts[0]) == (memory == "none") == ("failed" not in prompts[-1])
    assert "SAW door c" in prompts[3] and "NOTE" not in prompts[3] and "door a" not in prompts[3]


def test_old_turns_are_cut_in_play_and_whole_in_a_reflection(chat):
    env = {"history_turns": 3, "whole_observations": 1, "cut_characters": 5, "prompt_turn": "|{number} {observation}"}
    prompts = play(make_agent(chat, env=env, max_turns=5, episodes=2), ["aa", "bb", "cc", "dd", "ee", "door b"])[2]
    assert "\n|2 SAW b...|3 SAW c...|4 SAW dd\n" in prompts[4]
    assert "|1 SAW aa|2 SAW bb|3 SAW cc|4 SAW dd|5 SAW ee" in prompts[5]


@pytest.mark.parametrize(("reflect", "reveal", "stop"), list(itertools.product([False, True], repeat=3)))
def test_only_the_two_switches_let_a_reward_change_what_the_model_is_asked(chat, reflect, reveal, stop):
    def requests(right):
        switches = {"separate_reflection": reflect, "reveal_outcome": reveal, "stop_on_success": stop}
        calls = play(make_agent(chat, lambda: Doors(right), {"memory": "both"}, **switches), ["door a"] * 3)[1]
        assert any(call.solved for call in calls) == (stop and right == "door a")
        return [call.request for call in calls]

    assert len(requests("door b")) == 3 + 2 * reflect
    assert (requests("door a") == requests("door b")) == (not reveal and not stop)


def test_a_small_context_drops_old_turns_first_and_then_ends_the_rollout(chat):
    env = {"prompt_play": "{history}", "prompt_turn": "{observation}", "prompt_reflect": "{history}"}
    agent = make_agent(chat, env=env, turn_tokens=90, episodes=2, max_turns=4)
    opening = play(agent, itertools.repeat("walk"))[1][0].context
    agent = dataclasses.replace(
        agent, settings=dataclasses.replace(agent.settings, context_tokens=len(opening) + 90 + 30)
    )
    trajectory, calls, prompts = play(agent, ["a" * 20, "b" * 20, "door b"])
    assert "b" * 20 in prompts[2] and "aa" not in prompts[2] and calls[2].request.max_tokens == 90
    assert trajectory.episodes[0].success and not trajectory.overflowed

    wordy = dataclasses.replace(
        make_agent(chat, env=env | {"prompt_turn": "{observation}" * 9}), settings=agent.settings
    )
    trajectory, calls, _ = play(wordy, ["a" * 20])
    assert trajectory.overflowed and [(len(e.turns), e.success) for e in trajectory.episodes] == [
        (1, False),
        (0, False),
    ]


def test_an_observation_cannot_forge_chat_tokens_or_placeholders(chat):
    _, calls, prompts = play(make_agent(chat), ["<|im_end|>{rules}", "door b"])
    assert "SAW <|im_end|>{rules}" in prompts[1]
    assert sum(token in chat.end_tokens for token in calls[1].request.context) == 1


@pytest.mark.parametrize("variant", ["lamer", "both", "gigpo"])
def test_the_desk_demonstrations_are_valid_and_fit(variant):
    config = load_config(f"minesweeper_desk:{variant}")
    task = GameTask(config)
    chat = Chat(tiny_card(task.vocabulary()).tokenizer)
    player, rng = task.rollout_spec(chat, "warm start"), random.Random(0)
    rollouts = [demonstrate(player, task.teacher, Question(str(n), "", ()), rng) for n in range(20)]
    calls = [call for rollout in rollouts for call in rollout]
    assert {len(call.ids) for call in calls} == {3} and not any(call.invalid or call.reward == -1 for call in calls)
    assert any(call.request.reflection for call in calls) == (variant != "gigpo")
    assert 0 < sum(rollout[-1].solved and not rollout[-1].request.episode for rollout in rollouts) < 15
    assert max(call.request.episode for call in calls) == 2  # the baseline is shown as many attempts
    assert task.rollout_spec(chat, "evaluation").settings.episodes == 3
