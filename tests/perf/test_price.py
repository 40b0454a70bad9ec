"""The price, against arithmetic by hand and against the real loop's trips."""

import itertools

import jax
import numpy as np
import pytest
from toys import make_config_for, make_sampler

from mrsearch_jax.config import load_config
from mrsearch_jax.engine.requests import Generate
from mrsearch_jax.perf.plan import architecture_of, sized_for
from mrsearch_jax.perf.price import Roofline, price, price_config
from mrsearch_jax.perf.replay import Replay, Round, play_round
from mrsearch_jax.perf.slices import find_slice
from mrsearch_jax.sizing.memory import Lengths
from mrsearch_jax.step.sampler import Sampler
from mrsearch_jax.workdir.models import Model

H100 = find_slice("h100")
FLOPS = 0.85 * 989e12
BANDWIDTH = 0.85 * 3350e9
LAYERS = 2.774e9  # the weights of Qwen2.5-3B
HEAD = 0.311e9


def roofline_of(machine=H100, **changes):
    config = load_config("paper_3b", changes)
    architecture = architecture_of(config)
    config = sized_for(config, architecture, machine)
    return config, Roofline(config, architecture, machine)


def test_decoding_is_bound_by_memory_and_a_large_mixed_pass_by_arithmetic():
    _, roofline = roofline_of(engine={"slots": 64, "prefill_tokens": 1024})
    decoding = roofline.round(Round(0, 0, decode_passes=1, tile_keys=0, slot_keys=64 * 3000, tiles=0, lookups=0))
    assert decoding["matmuls"] == pytest.approx(2 * (LAYERS + HEAD) / BANDWIDTH, rel=0.01)
    assert decoding["attention"] == pytest.approx(2 * 64 * 3000 * 36 * 1024 / BANDWIDTH)
    mixed = roofline.round(Round(0, 1, 0, 0, 0, 0, 0))
    assert mixed["matmuls"] == pytest.approx(2 * LAYERS * 1088 / FLOPS + 2 * HEAD / BANDWIDTH, rel=0.01)
    _, parallel = roofline_of(find_slice("h100-2"), mesh={"model": 2}, engine={"slots": 64})
    all_reduces = 36 * 2 * 64 * 2048 * 2 / (0.85 * 450e9)  # between two chips, each sends the whole array's bytes
    assert parallel.round(Round(0, 0, 1, 0, 0, 0, 0))["collectives"] == pytest.approx(all_reduces)


@pytest.mark.parametrize(("changes", "passes"), [({}, 4), ({"engine.remat": False}, 3), ({"ppo.kl_weight": 0.1}, 5)])
def test_an_update_costs_its_passes_over_the_rows(changes, passes):
    """The five rollouts share their prompt, and fill one row."""
    small = {"questions_per_step": 1, "episodes": 1, "ppo.mini_batches": 1, "engine.remat": True}
    small["engine.micro_batch_tokens"] = 16384
    config, roofline = roofline_of(**small | changes)
    replay = Replay(config, roofline.layout, Lengths(turn=10))
    replay.sample(roofline.round, 0)
    head_passes = 4 if "ppo.kl_weight" in changes else 3
    flops = 2 * (passes * 16384 * LAYERS + head_passes * 1024 * HEAD)
    assert roofline.update(replay)["matmuls"] == pytest.approx(flops / FLOPS, rel=0.01)


def test_the_price_follows_the_lengths_and_lies_within_its_range():
    config = load_config("paper_3b", {"questions_per_step": 8})
    short, long = (price_config(config, H100, Lengths(turn=turn), 0.05) for turn in (100, 300))
    assert 2 < long["priced_seconds"]["sample"] / short["priced_seconds"]["sample"] < 4
    for key, value in (("seconds", long["priced_seconds"]["step"]), ("hours", long["priced_hours"])):
        assert long["priced_range"][key][0] < value < long["priced_range"][key][1]


def test_the_papers_step_is_priced_as_others_timings_suggest():
    """perf/price.py derives these bounds from measurements of the same kernels and chips."""
    assert 215 < price(find_slice("v5p-32"), "paper_7b", [], 0.05)["priced_seconds"]["step"] < 300


@pytest.mark.parametrize("mixed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_replay_takes_the_rounds_that_the_device_takes(mixed, monkeypatch):
    def groups():
        def agent(rng):
            context = (1,)
            for _ in range(3):
                context += (2,) * int(rng.integers(70))
                context += (0,) * (yield Generate(context, int(rng.integers(1, 15)))).tokens

        return [[agent(np.random.default_rng([q, g])) for g in range(3 + 3 * q)] for q in range(2)]

    engine = {"slots": 3, "prefill_tokens": 16, "mixed_passes": mixed}
    config = make_config_for("tiny", engine=engine, mesh={"data": 2})
    model, seen, exchange = Model("tiny", config), {0: [], 1: []}, Sampler.exchange
    sampler = make_sampler(config, model)
    sampler.stop_table *= 0  # so that each call has the length that it asks for

    def watched(self, shard, report):
        orders = exchange(self, shard, report)
        seen[shard].append(jax.tree.map(np.array, (report, orders)))
        return orders

    monkeypatch.setattr(Sampler, "exchange", watched)
    sampler.run({"policy": model.load()}, groups())
    rounds = list(zip(seen[0], seen[1], strict=True))
    assert len(rounds) > 10
    for before, after in itertools.pairwise(rounds):
        replayed, _ = play_round(sampler.layout, [orders for _, orders in before], np.full((2, 3), 99))
        for ours, (real, _) in zip(replayed, after, strict=True):
            assert (ours.busy, ours.mixed_passes) == (real.busy, real.mixed_passes)
            np.testing.assert_array_equal(ours.slots.offset, real.slots.offset)
            np.testing.assert_array_equal(ours.slots.remaining, real.slots.remaining)
