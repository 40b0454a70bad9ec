"""A run's hours, and what a slow retriever does to sampling, on the virtual clock."""

import math
import time
from collections import Counter

import pytest

from mrsearch_jax import Trainer, load_config
from mrsearch_jax.agents.tools import Tool
from mrsearch_jax.config.fields import freeze
from mrsearch_jax.engine import scheduler
from mrsearch_jax.perf.replay import Replay
from mrsearch_jax.perf.run_price import run_hours, search_capacity
from mrsearch_jax.perf.slices import find_slice
from mrsearch_jax.perf.steps import engine_layout
from mrsearch_jax.pretrained.hugging_face import read_shapes
from mrsearch_jax.sizing.memory import Lengths

QWEN_7B, V5P = read_shapes("Qwen/Qwen2.5-7B"), find_slice("v5p-32")


def paper(**changes):
    return freeze(load_config("paper_7b", changes))


def sampled(delay, rate=math.inf, lengths=Lengths(), pool=0, shards=1):  # noqa: B008
    """Returns the seconds, if a round takes 0.05, and the tokens that were prefilled."""
    engine = {"slots": 8, "prefill_tokens": 192, "cache_tokens": pool}
    config = paper(questions_per_step=16, mesh={"data": shards}, engine=engine)
    replay = Replay(config, engine_layout(config, QWEN_7B), lengths)
    return replay.sample(lambda _: Counter(host=0.05), delay, rate).total(), replay.prefilled_tokens


def test_slow_searches_evict_no_rollout():
    assert sampled(2.0)[1] == pytest.approx(sampled(0.0)[1], rel=0.02)


@pytest.mark.parametrize(("lengths", "most"), [(Lengths(), 1.1), (Lengths(turn=400, passages=700), 2)])
def test_a_pool_for_the_expected_contexts_does_not_thrash(lengths, most):
    """Even if rollouts are twice as long as expected. If the evicted could evict others, they would prefill 5 times."""
    roomy, tight = (sampled(0.05, lengths=lengths, pool=8 * tokens)[1] for tokens in (3 * 8192, 4400))
    assert tight < most * roomy


@pytest.mark.parametrize("shards", [1, 8])  # of which only some are replayed
def test_a_retrievers_capacity_bounds_the_sampling(shards):
    searches = 16 * 5 * 3 * 2
    assert searches / 2 <= sampled(0.0, rate=2, shards=shards)[0] < 1.2 * searches / 2


def test_the_capacity_follows_the_retriever():
    nodes = "127.0.0.1:9,127.0.0.2:9"
    configs = [paper(), paper(search=f"http://{nodes}/retrieve"), paper(search_options={"on_devices": True})]
    assert [search_capacity(config, V5P).rate for config in configs] == [math.inf, 2 * 77, 4 * 200]


def test_the_hours_count_steps_evaluations_and_checkpoints():
    found = run_hours(paper(), QWEN_7B, V5P, {"sample": 256, "step": 360})
    # A rollout takes 0.1 s. Seven evaluations score 512 questions of six data sets, and Bamboogle's 125.
    seconds = {
        "steps": 300 * 360,
        "evaluations": 7 * 319.7,
        "checkpoints": 31 * 91.4 / 4 / 5,
        "final_evaluation": 5171.3,
    }
    assert found["priced_hours_by_part"] == pytest.approx({name: x / 3600 for name, x in seconds.items()}, abs=0.006)
    assert found["priced_chip_hours"] == pytest.approx(16 * sum(seconds.values()) / 3600, abs=0.1)


def test_a_run_says_once_that_it_mostly_waits(warm_config, monkeypatch, recwarn):
    clock = [0.0]

    def slow_search(queries):
        time.sleep(0.1)
        clock[0] += 100  # on the scheduler's clock alone
        time.sleep(0.1)
        return ["nothing"] * len(queries)

    monkeypatch.setattr(scheduler, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    with Trainer(warm_config()) as trainer:
        trainer.step()
        assert not any("waited for search" in str(each.message) for each in recwarn)
        fork = trainer.fork({"agent.tools": Tool("search", "", slow_search), "deterministic": False})
        fork.step(), fork.step()
    assert sum("waited for search" in str(each.message) for each in recwarn) == 1
