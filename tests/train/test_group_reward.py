"""`config.group_reward`, which sees all the rollouts of a question."""

import itertools
import json
import time

import numpy as np
import pytest
from train.test_python import QUESTIONS

from mrsearch_jax import Trainer, UserError, attempt, declare, load_config
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.group_reward import rewarded_together
from mrsearch_jax.engine.requests import Call, Generate
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.tasks import make_task

CHAT = Chat(tiny_card([]).tokenizer)


@pytest.fixture(scope="module")
def base(warm_config):
    with Trainer(warm_config()) as trainer:
        yield trainer


def by_place(group):
    return np.arange(len(group)) - 1


def played(order, config="demo", **changes):
    """Plays three rollouts to their ends in this order. The model of the n-th answers n."""
    task = make_task(load_config(config, {"agent.tools": "", "agent.turn_tokens": 30} | changes))
    with task.opened(None):
        spec, results = task.rollout_spec(CHAT, "training"), {}
        agents = rewarded_together(spec, spec.group_reward, task.training_questions()[0], 3)
        for n in order:
            reply = None
            while n not in results:
                try:
                    request = agents[n].send(reply)
                except StopIteration as end:
                    results[n] = end.value
                else:
                    is_call = isinstance(request, Generate)
                    ids = CHAT.encode(f"<answer>{n}</answer>")
                    reply = Call.of(request, ids) if is_call else request.tool([request.argument])[0]
    return [results[n] for n in range(3)]


def rewards(path):
    for episode in path.episodes:
        assert not episode.turns or episode.reward == pytest.approx(sum(call.reward for call in episode.turns))
    return [episode.reward for episode in path.episodes]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_it_is_called_once_on_the_group_in_order_whichever_rollout_ends_last(order):
    seen = []

    async def group_reward(group, question, play):
        seen.append(([each.answer for each in group], question.id, play.fill("{answer}{episode}")))
        group[0].episodes[0].turns[0].reward += 0.25
        return [10 * int(each.answer) for each in group]

    group = played(order, group_reward=group_reward, reward=lambda trajectory: 1)
    assert seen == [(["0", "1", "2"], group[0].question.id, "1")]
    assert list(map(rewards, group)) == [[1.25, 1, 1], [1, 1, 11], [1, 1, 21]]


@declare(branches=2)
def branching(play):
    context = play.opening()
    context += yield from attempt(play, context)
    yield from play.branch(2, lambda: attempt(play, context))


@declare(branches=2)
def overflowing_as_it_branches(play):
    contexts = [play.opening(), play.opening() * 99]
    yield from attempt(play, play.opening())
    yield from play.generate(play.opening())
    yield from play.branch(2, lambda: attempt(play, contexts.pop()))


@pytest.mark.parametrize("agent", [branching, overflowing_as_it_branches])
def test_each_path_of_a_rollout_earns_it_once(agent):
    group = played(range(3), group_reward=by_place, reward="none", episodes=2, **{"agent.name": agent})
    assert [list(map(rewards, each.paths())) for each in group] == [[[0, n]] * 2 for n in (-1, 0, 1)]


def test_a_game_may_have_one():
    def last_rewards(group_reward):
        return np.array([rewards(each)[-1] for each in played(range(3), "sokoban", group_reward=group_reward)])

    assert last_rewards(by_place) - last_rewards(lambda group: [0, 0, 0]) == pytest.approx([-1, 0, 1])


def generating(group, play):
    yield from play.generate(play.opening())


def undeclared(group, play):
    yield from play.score(play.opening(), (1,))


def too_short(group):
    group[1].episodes[0].turns[0].signals["each"] = [1.0]
    return [0, 0, 0]


@pytest.mark.parametrize(
    ("group_reward", "message"),
    [
        (lambda group: [1, 2], "one number for each of the 3 rollouts, and has 2"),
        (lambda group: 1.0, "one number for each of the 3 rollouts, as a list"),
        (lambda group: [1, None, 2], "each item of a group's reward must be a finite number"),
        (lambda group: group.sort(), "'tuple' object has no attribute 'sort'"),
        (generating, "may score tokens, but not generate them"),
        (undeclared, r"needs @declare\(scores=\['policy'\]\)"),
        (too_short, "the signal 'each' must have one number for each of the 18 tokens"),
    ],
)
def test_a_broken_contract_names_the_users_file_and_the_rule(group_reward, message):
    with pytest.raises(UserError, match=message) as error:
        played(range(3), group_reward=group_reward)
    assert str(error.value).startswith(__file__)


def assert_credited_as_rewarded(groups):
    for group in groups:
        returns = np.array([sum(rewards(each)) for each in group])
        assert [next(t.turns()).advantage for t in group] == pytest.approx((returns - returns.mean()) * 5 / 4, abs=1e-5)


def test_it_comes_before_credit_and_before_resampling_decides(base):
    changes = {"reward": "none", "silence_may_pay": True, "resample": 2}
    trainer = base.fork(changes | {"group_reward": by_place})
    groups, row = trainer.rollout(), trainer.step()
    assert all(list(map(rewards, group)) == [[0, n] for n in range(-1, 4)] for group in groups)
    assert_credited_as_rewarded(groups)
    assert (row["resampled_groups"], row["reward_episode_2"], row["zero_advantage_share"]) == (0, 1, 0)
    assert trainer.update(groups)["reward_episode_2"] == 1  # and it is not added again
    assert base.fork(changes | {"group_reward": lambda group: [1] * 5}).step()["resampled_groups"] == 8


@pytest.mark.slow
@pytest.mark.parametrize("silence_may_pay", [False, True])
def test_a_last_episode_that_never_ran_earns_it_only_if_silence_may_pay(base, silence_may_pay):
    def for_silence(group):
        return [1 if each.episodes[-1].answer is None else -1 for each in group]

    changes = {"reward": "none", "group_reward": for_silence, "silence_may_pay": silence_may_pay}
    groups = base.fork(changes | {"sampling.temperature": 1.5, "context_tokens": 56}).rollout(QUESTIONS)
    last = [[each.episodes[-1] for each in group] for group in groups]
    mixed = [each for each in last if any(e.answer for e in each) and not all(e.turns for e in each)]
    assert {e.reward for each in mixed for e in each if not e.turns} == {1 if silence_may_pay else -1}
    assert_credited_as_rewarded(groups)


class Counting:
    def __init__(self):
        self.groups = 0

    def __call__(self, group):
        self.groups += 1
        return by_place(group)

    def state_dict(self):
        return {"groups": self.groups}

    def load_state_dict(self, state):
        self.groups = state["groups"]


def test_a_run_records_its_code_and_its_state_and_an_evaluation_does_not_call_it(warm_config, tmp_path):
    with Trainer(warm_config({"group_reward": Counting(), "eval_reward": True}), tmp_path) as trainer:
        trainer.step()
        trainer.evaluate()
    with Trainer(warm_config({"group_reward": (resumed := Counting()), "eval_reward": True}), tmp_path):
        assert resumed.groups == 4
    assert "group_reward" in json.loads((tmp_path / "run.json").read_text())["code"]
    with pytest.raises(UserError, match="holds another run: group_reward"):
        Trainer(warm_config(), tmp_path)


@pytest.mark.slow
def test_it_scores_tokens_while_other_groups_sample_on_two_shards(warm_config):
    @declare(scores=["policy"])
    def rescoring(group, play):
        time.sleep(0.05)
        for call in (call for each in group for call in each.turns()):
            call.signals["again"] = yield from play.score(call.context, call.ids)
        return by_place(group)

    config = warm_config({"group_reward": rescoring, "deterministic": False, "mesh.data": 2})
    assert make_task(config).parts()["group_reward"].needs.scores == ("policy",)  # from which `plan` learns of the pass
    with Trainer(config) as trainer:
        groups = trainer.rollout()
    for call in (call for group in groups for each in group for call in each.turns()):
        assert call.signals["again"] == pytest.approx(call.log_probs, abs=1e-4)
    assert_credited_as_rewarded(groups)
