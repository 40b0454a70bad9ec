"""A user's own parts: what each is given, and what it is told when it breaks its contract."""

import itertools
import json
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from train.test_python import QUESTIONS, weights

from mrsearch_jax import Tool, Trainer, UserError, attempt, declare, load_config
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.rewards import f1
from mrsearch_jax.search import Hit


@pytest.fixture(scope="module")
def base(warm_config):
    with Trainer(warm_config()) as trainer:
        yield trainer


def episodes(groups):
    return [[episode for trajectory in group for episode in trajectory.episodes] for group in groups]


def brevity(prediction, golden_answers):
    return f1(prediction, golden_answers) - 0.01 * len(prediction) - 1


@pytest.mark.parametrize("context_tokens", [256, 56], ids=["no answer", "overflow"])
def test_silence_never_outranks_an_answer(base, context_tokens):
    changes = {"reward": brevity, "sampling.temperature": 1.5, "context_tokens": context_tokens}
    groups = base.fork(changes).rollout(QUESTIONS)
    mixed = [group for group in episodes(groups) if len({episode.answer is None for episode in group}) == 2]
    assert mixed
    for group in mixed:
        assert max(e.reward for e in group if e.answer is None) <= min(e.reward for e in group if e.answer) < 0
    assert any(not episode.turns for group in mixed for episode in group) == (context_tokens == 56)
    for group in groups:  # credit has seen those rewards, those of episodes that never ran among them
        returns = np.array([sum(episode.reward for episode in trajectory.episodes) for trajectory in group])
        assert [next(t.turns()).advantage for t in group] == pytest.approx((returns - returns.mean()) * 5 / 4, abs=1e-5)


def test_a_reward_may_pay_for_abstaining_if_the_config_says_so(base):
    def reward(trajectory):
        return 0.5 if trajectory.episodes[-1].answer is None else -1

    groups = base.fork({"reward": reward, "silence_may_pay": True, "sampling.temperature": 1.5}).rollout(QUESTIONS)
    assert {(e.answer is None, e.reward) for group in episodes(groups) for e in group} == {(True, 0.5), (False, -1)}


def test_rewards_run_side_by_side_and_only_when_they_count(warm_config):
    calls, together, lock = [], threading.Event(), threading.Lock()

    def judge(question, trajectory):
        with lock:
            calls.append(len(trajectory.episodes))
            if len(calls) == 2:
                together.set()
        assert together.wait(60)  # the first call ends only once a second has begun
        return {"length": len(question.question), "bonus": np.True_}

    with Trainer(warm_config({"reward": judge, "warm_start.steps": 10, "deterministic": False})) as trainer:
        assert "eval/reward" not in trainer.evaluate() and not calls
        row = trainer.step()
        assert sorted(calls) == [1] * 20 + [2] * 20
        assert row["signal/bonus"] == 1 and row["reward"] == pytest.approx(row["signal/length"] + 1)
        scores = trainer.fork({"eval_reward": True}).evaluate()
        assert scores["eval/reward"] == pytest.approx(scores["eval/signal/length"] + 1) and len(calls) == 60


def test_placeholders_are_filled_in_every_prompt(base):
    prompts = {"reflection": "{answer}|{question}|{episode}/{episodes}|{{x}}{ }", "passage": "{episode}:{text}"}
    spec, script = (
        base.fork({"prompts": prompts})._run.spec,
        itertools.cycle(["<search>rival</search>", "<answer>A</answer>"]),
    )
    trajectory = scripted(spec, QUESTIONS[0], lambda _, request: Call.of(request, spec.chat.encode(next(script))))
    context = spec.chat.decode(trajectory.episodes[1].turns[0].context)
    assert f"A|{QUESTIONS[0].question}|2/2|{{x}}{{ }}" in context and "<information>1:The rival" in context
    for field in ("prompts.reflection", "prompts.invalid", "env.prompt_retry"):
        with pytest.raises(UserError, match=rf"config\.{field} has the unknown placeholder \{{anwser\}}"):
            base.fork({field: "{anwser}"})


def test_every_logged_trajectory_has_its_rebuilt_contexts(base, tmp_path):
    with base.fork({"agent.memory": "none", "logged_trajectories": 6}, tmp_path) as trainer:
        assert all(each.episodes[1].turns[0].rebuilt_context for group in trainer.rollout() for each in group)
        trainer.step()
    lines = [json.loads(line) for line in (tmp_path / "trajectories/000001.jsonl").read_text().splitlines()]
    seen = [line["question"]["question"] in line["episodes"][1]["turns"][0]["rebuilt_context"][0] for line in lines]
    assert seen == [True] * 6


def test_a_retriever_is_any_object_with_search(base):
    class Shelf:
        def search(self, queries, top_k):
            return [["plain", {"text": query, "title": "T"}, Hit("3", "", "too many", 0)] for query in queries]

    searches = [c for group in base.fork({"search": Shelf()}).rollout() for t in group for c in t.turns() if c.hits]
    assert searches and all([(h.title, h.text) for h in c.hits] == [("", "plain"), ("T", c.argument)] for c in searches)


def length(trajectory):
    for call in trajectory.episodes[-1].turns:
        call.signals["length"] = len(call.text)
    return 0


def by_signal(records, config):
    return records.signals["length"] * config.options.scale + records.episode


def test_signals_reach_the_estimator_and_any_optax_optimiser_and_schedule_update(warm_config, tmp_path):
    chain = lambda rate: optax.chain(optax.scale_by_schedule(lambda n: 1.0), optax.sgd(lambda n: rate))  # noqa: E731
    changes = {"reward": length, "credit.estimator": by_signal, "options.scale": 0.5, "ppo.mini_batches": 1}
    changes |= {"optimizer": {"name": chain, "schedule": optax.linear_schedule(0.1, 0, 4), "max_grad_norm": 1e9}}
    with Trainer(warm_config(changes), tmp_path) as trainer:
        for scale, each in ((0.5, trainer), (3.0, trainer.fork({"options.scale": 3}))):
            for n, episode in ((n, e) for group in each.rollout() for t in group for n, e in enumerate(t.episodes)):
                assert [call.advantage for call in episode.turns] == [len(c.text) * scale + n for c in episode.turns]
        trainer.step()
    with Trainer(warm_config(changes), tmp_path) as trainer:  # both of the chain's counts come back
        assert [int(count) for count in jax.tree.leaves(trainer._compiled_step.state["policy"].optimizer)] == [1, 1]
        before, row = weights(trainer), trainer.step()
        assert row["learning_rate"] == pytest.approx(0.075)
        assert np.linalg.norm(weights(trainer) - before) == pytest.approx(0.075 * row["grad_norm"], rel=1e-3)
    assert json.loads((tmp_path / "run.json").read_text())["config"]["credit"]["estimator"] == f"{__file__}:by_signal"


def test_a_schedule_warms_up_and_falls_and_epochs_repeat_the_updates(base):
    changes = {"optimizer": {"schedule": "cosine", "warmup_steps": 1, "learning_rate": 1e-4}, "ppo.epochs": 2}
    rows = base.fork(changes | {"steps": 4, "data.eval": ""}).train()
    assert [row["learning_rate"] for row in rows] == pytest.approx([0.5e-4, 1e-4, 0.75e-4, 0.25e-4])
    assert {row["updates"] for row in rows} == {4}


def test_groups_that_teach_nothing_give_way_to_fresh_questions_and_exactly_so_again(base):
    def reward(question, trajectory):
        return len(question.question) % 2 * sum(map(ord, trajectory.episodes[-1].answer or ""))

    plain, first, again = (base.fork({"reward": reward, "resample": n, "seed": 1}).step() for n in (0, 20, 20))
    assert plain["zero_advantage_share"] > 0 == first["zero_advantage_share"]
    assert first["resampled_groups"] >= 4 * plain["zero_advantage_share"]
    assert first["reward"] == plain["reward"]  # of the first draw, so that curves compare
    assert first | {"seconds": 0} == again | {"seconds": 0}


def too_many_episodes(play):
    for _ in range(play.settings.episodes + 1):
        yield from attempt(play, play.opening())


def forgets_yield_from(play):
    yield from play.generate(play.opening())
    play.finish("x")


def adds_an_attempt(play):
    yield from play.generate(play.opening() + attempt(play, play.opening()))


def never_finishes(play):
    yield from play.generate(play.opening())


def bare_yield(play):
    yield play.generate(play.opening())


def undeclared_tag(play):
    yield from play.generate(play.opening(), ["plan"])


def undeclared_score(play):
    yield from play.score(play.opening(), (1,))


def text_for_tokens(play):
    yield from play.generate("Hello")


def hangs(prediction, golden):
    time.sleep(3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent.name": too_many_episodes}, "too_many_episodes broke .* episode index 2, but config.episodes is 2"),
        ({"agent.name": forgets_yield_from}, r"play\.finish\(\.\.\.\) does nothing without `yield from`"),
        ({"agent.name": adds_an_attempt}, "Write `yield from` before `attempt`"),
        ({"agent.name": never_finishes}, "must end each episode"),
        ({"agent.name": bare_yield}, "must write `yield from"),
        ({"agent.name": undeclared_tag}, r"needs @declare\(tags=\['plan'\]\)"),
        ({"agent.name": undeclared_score}, r"needs @declare\(scores=\['policy'\]\)"),
        ({"agent.name": text_for_tokens}, "a context must be some token ids"),
        ({"agent.name": lambda play: None}, "must be a generator"),
        ({"reward": lambda trajectory: float("nan")}, "a reward must be a finite number .*, not nan"),
        ({"reward": lambda trajectory: {"a": [1]}}, "the signal 'a' must be a finite number"),
        ({"reward": lambda trajectory: float(jnp.mean(jnp.array([1.0])))}, "must not use JAX"),
        ({"reward": hangs, "code_timeout": 0.2}, r"(?s)hangs passed the time limit .* 0\.2 s.*time\.sleep\(3\)"),
        ({"agent.tools": Tool("search", "", lambda queries: "one")}, "a reply for each of its"),
        ({"agent.tools": Tool("search", "", lambda queries: [7] * len(queries))}, "must be text or a list of Hits"),
        (
            {"credit.estimator": lambda records, config: records.reward.sum(2)},
            r"\[Q, G, C\] = \(4, 5, 6\), not \(4, 5\)",
        ),
        ({"credit.estimator": lambda records, config: 1 if config.gamma else 0}, "use jax.numpy, and jnp.where"),
        ({"ppo.loss": lambda batch, log_probs, config: log_probs.mean()}, "a value for each token"),
        ({"ppo.loss": lambda batch, log_probs, config: batch.sum_over_call(1)}, r"needs @declare\(call_sums=True\)"),
        ({"optimizer.name": lambda rate: rate}, "must be an Optax transformation"),
    ],
)
def test_a_broken_contract_names_the_users_file_and_the_rule(base, changes, message):
    with pytest.raises(UserError, match=message) as error:
        base.fork(changes).step()
    assert __file__ in str(error.value)


def test_what_is_not_finite_on_the_device_stops_the_step_before_any_update(base):
    def estimator(records, config):
        return records.signals["length"] / config.options.first

    def loss(batch, log_probs, config):
        return log_probs * batch.advantages / config.options.second

    parts = {
        "reward": length,
        "credit.estimator": estimator,
        "ppo.loss": loss,
        "options": {"first": 1.0, "second": 1.0},
    }
    for changes, message in (
        ({"options.first": 0}, "estimator broke its contract: advantages must be finite"),
        ({"options.second": 0}, "loss broke its contract: the losses must be finite"),
        ({"reward": "em"}, "estimator reads the signal 'length', which no call has had"),
    ):
        fork = base.fork(parts).fork(changes)
        with pytest.raises(UserError, match=message):
            fork.step()
        assert fork.steps_done == 0
        np.testing.assert_array_equal(weights(fork), weights(base))


def test_the_default_step_holds_no_pass_for_a_seam_that_it_does_not_use(base):
    @declare(scores=["policy"])
    def scorer(play):
        return 0

    def callbacks(trainer):
        return (
            trainer._compiled_step.program.lower().as_text().count("stablehlo.custom_call @xla_ffi_python_cpu_callback")
        )

    assert callbacks(base) == 4  # the exchange, the records, packing, and a row
    assert callbacks(base.fork({"reward": scorer})) == 7


class Empty:
    def search(self, queries, top_k):
        return [[] for _ in queries]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"search": Empty}, "every search came back empty"),
        ({"reward": lambda prediction, _: 1e37 * (len(set(prediction)) % 2)}, "every update was skipped"),
    ],
)
def test_a_run_that_cannot_learn_warns_at_once_and_then_stops(base, changes, cause):
    fork = base.fork(changes | {"max_futile_steps": 2})
    with pytest.warns(RuntimeWarning, match=cause):
        fork.step()
    with pytest.raises(UserError, match=f"the last 2 steps cannot have taught anything: {cause}"):
        fork.step()


class Flaky:
    """A search tool of which every n-th call fails."""

    def __init__(self, every):
        self.every, self.calls = every, itertools.count(1)

    def search(self, query: str):
        if next(self.calls) % self.every == 0:
            raise ConnectionError
        return [Hit("1", "", f"The {query} is Barak.", 1.0)]


@pytest.mark.filterwarnings("ignore:(the tool search|most calls|this evaluation)")
def test_a_tool_that_fails_one_call_in_twenty_finishes_a_run_and_one_that_always_fails_stops_it(warm_config, tmp_path):
    flaky = Flaky(every=20)
    config = warm_config({"agent.tools": [flaky.search], "steps": 3, "eval_every": 1, "max_futile_steps": 2})
    with Trainer(config, tmp_path) as trainer:
        rows = trainer.train()
        assert all(0 < row["failed_share/search"] < 0.1 and row["grad_norm"] > 0 for row in rows[1:])
        assert all("eval/em" in row for row in rows) and any(row.get("eval/left_out_share") for row in rows)

        flaky.every = 1  # an outage
        assert trainer.evaluate().keys() == {"eval/left_out_share"}
        assert trainer.step()["failed_share/search"] == 1
        with pytest.raises(UserError, match=r"(?s)search have failed in the last 2 steps.*checkpoints/3"):
            trainer.step()
        fork = trainer.fork()
    with pytest.raises(UserError, match=r"(?s)failed 20 times in a row.*raise ConnectionError"):
        fork.step()


def test_what_can_be_known_at_the_start_is_refused_then(base, tmp_path):
    for long in (999, 100):
        rows = [{"question": "why " * 300 * (n < long) + "so?", "answer": "x"} for n in range(1000)]
        (tmp_path / f"{long}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(UserError, match="takes more for 200 of the 200 questions checked"):
        base.fork({"data.train": tmp_path / "999.jsonl"})
    with pytest.warns(RuntimeWarning, match="for 20 of the 200"):
        base.fork({"data.train": tmp_path / "100.jsonl"})
    with pytest.raises(UserError, match="observation_tokens is 2, which leaves no room"):
        base.fork({"agent.observation_tokens": 2})
    with pytest.raises(UserError, match="top_k must be between 1 and 1000"):
        load_config("demo", {"agent.top_k": 1001})
