"""The sizes that a run chooses from its devices."""

import pytest

from mrsearch_jax import UserError, load_config
from mrsearch_jax.config.fields import freeze
from mrsearch_jax.model.kernels import Target
from mrsearch_jax.perf import plan
from mrsearch_jax.perf.slices import find_slice
from mrsearch_jax.sizing.choice import Hardware, check_fits, sized


def chosen(name, where, **changes):
    config = freeze(load_config(name, changes))
    return plan.sized_for(config, plan.architecture_of(config), find_slice(where))


@pytest.mark.parametrize(
    ("name", "where", "mesh", "slots", "remat"),
    [
        ("paper_3b", "h100-1", (1, 1), 96, True),
        ("paper_3b", "v5e-16", (8, 2), 64, True),
        ("paper_7b", "v5p-32", (16, 1), 64, False),
        ("paper_7b", "v6e-32", (16, 2), 64, True),
        ("kaggle", "v5e-8", (4, 2), 64, False),
        ("kaggle", "a100-40gb", (1, 1), 64, False),
        ("colab", "v5e-1", (1, 1), 64, False),
        ("colab", "t4", (1, 1), 64, False),
    ],
)
def test_shipped_configs_fit_the_hardware_that_they_are_meant_for(name, where, mesh, slots, remat):
    config = chosen(name, where)
    machine = find_slice(where)
    assert (config.mesh.data, config.mesh.model, config.engine.remat) == (*mesh, remat)
    assert config.engine.slots >= slots
    arrays = plan.largest_arrays(config, plan.architecture_of(config), machine)
    assert plan.least_bytes(arrays) < 0.9 * machine.hbm_bytes


def test_the_pool_takes_the_free_memory_and_the_slots_follow_the_expected_context():
    # An H100 has 63.07 GiB to use, of which the state takes 34.49 and the sampling copy 5.75. A token takes 36 KiB.
    engine = chosen("paper_3b", "h100").engine
    assert engine.cache_tokens == pytest.approx((63.07 - 34.49 - 5.75) * 2**20 / 36, rel=1e-3)
    # Six episodes need 190 + 18 x 150 + 12 x 450 + 5 x 80 = 8,690 tokens, so the pool holds 76 such rollouts.
    assert chosen("paper_3b", "h100", episodes=6, context_tokens=16384).engine.slots == 72
    assert chosen("paper_3b", "h100", engine={"cache_tokens": 10 * 4400}).engine.slots == 8


def test_the_index_on_the_devices_does_not_cost_the_papers_run_its_activations():
    assert chosen("paper_7b", "v5p-32", search_options={"on_devices": True}).engine.remat is False


def test_what_a_config_says_stays():
    engine = {"slots": 5, "remat": True, "cache_tokens": 10000, "prefill_tokens": 16, "micro_batch_tokens": 9000}
    config = chosen("paper_7b", "v5p-32", engine=engine, mesh={"model": 2})
    assert {name: config.engine[name] for name in engine} == engine and dict(config.mesh) == {"data": 8, "model": 2}


def test_the_data_shards_divide_the_batch_and_a_cpu_keeps_its_defaults():
    assert dict(chosen("paper_7b", "v5p-32", questions_per_step=4).mesh) == {"data": 4, "model": 4}
    config = freeze(load_config("paper_7b"))
    on_cpu = sized(config, plan.architecture_of(config), Hardware(Target(), 1, 1, 0))
    assert (on_cpu.mesh.model, on_cpu.engine.slots, on_cpu.engine.cache_tokens, on_cpu.engine.remat) == (1, 16, 0, True)


def test_what_cannot_fit_is_refused_at_once():
    config = chosen("paper_3b", "v5e-1")
    with pytest.raises(UserError, match=r"needs at least 49\.5 GiB on each device, and they have 15\.8.*lora\.rank"):
        check_fits(config, plan.architecture_of(config), find_slice("v5e-1").hardware)
