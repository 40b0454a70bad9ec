"""`mrsearch plan` with a stand-in for the compiler. test_at_scale.py and test_gpu_compiler.py have the real ones."""

import dataclasses
import importlib.util
import json
import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

from mrsearch_jax.cli import main
from mrsearch_jax.cli.plan import _describe
from mrsearch_jax.config import load_config
from mrsearch_jax.config.fields import freeze
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.perf import plan, price
from mrsearch_jax.perf.slices import GIB, Slice, find_slice
from mrsearch_jax.pretrained.hugging_face import PUBLISHED, read_shapes


@pytest.fixture
def compiler(monkeypatch):
    """It finds `factor` times what arithmetic does, and words its refusals as the real one does."""
    state = SimpleNamespace(factor=1.05, calls=0)

    def compiled_step(config, architecture, machine, quick):
        state.calls += 1
        size = int(state.factor * plan.least_bytes(plan.largest_arrays(config, architecture, machine)))
        if size > machine.hbm_bytes:
            raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: Used {size / GIB:.2f}G of 15.75G hbm.")
        return {"temporaries": size}

    monkeypatch.setattr(plan, "compiled_step", compiled_step)
    monkeypatch.setattr(price, "price_config", lambda *_: {"priced_seconds": None})
    monkeypatch.setattr(plan, "_parts_of_peak", lambda parts: parts)
    return state


def report(capsys, *arguments):
    assert main(["plan", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "billions"),  # as the model cards give them
    [("2.5-0.5B", 0.49), ("2.5-1.5B", 1.54), ("2.5-3B", 3.09), ("2.5-7B", 7.61), ("2.5-14B", 14.7), ("3-4B", 4.0)],
)
def test_shipped_shapes_have_the_published_sizes(name, billions):
    architecture = PUBLISHED[f"Qwen/Qwen{name}"]
    assert architecture.parameters == pytest.approx(billions * 1e9, rel=0.01)
    if name in ("2.5-7B", "3-4B"):
        leaves = jax.tree.leaves(jax.eval_shape(lambda: Decoder(architecture, "float32", nnx.Rngs(0))))
        assert architecture.parameters == sum(math.prod(leaf.shape) for leaf in leaves)


@pytest.mark.parametrize(
    ("size", "parameters"),  # of the text model, as counted in the published safetensors files
    [("0.8B", 752_393_024), ("2B", 1_881_825_088), ("4B", 4_205_751_296), ("9B", 8_953_803_264)],
)
def test_qwen3_5_has_exactly_its_published_size(size, parameters):
    assert read_shapes(f"Qwen/Qwen3.5-{size}").parameters == parameters


def test_any_other_model_needs_only_its_config(tmp_path):
    with pytest.raises(UserError, match=tmp_path.name):
        read_shapes(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 5}))
    assert read_shapes(str(tmp_path)).layers == 5


def test_what_arithmetic_rules_out_is_not_compiled_and_another_slice_is_named(compiler, capsys):
    found = report(capsys, "--config=paper_7b", "--tpu=v5litepod-4")
    assert (found["fits"], found["source"], compiler.calls) == (False, "arithmetic", 1)
    assert found["peak_bytes_per_chip"] > 7.6e9 * 12 / 4
    other = found["suggestion"]
    assert other["fits"] and other["tpu"].startswith("v5e-") and other["slots"] >= 32
    assert report(capsys, "--config=paper_7b", f"--tpu={other['tpu']}", *other["flags"])["fits"]
    assert main(["plan", "--config=paper_7b", "--tpu=v5e-4"]) == 0
    text = capsys.readouterr().out
    assert "does not fit v5e-4: at least" in text and f"It fits {other['tpu']}" in text


@pytest.mark.parametrize("factor", [1.05, 2])
def test_chosen_flags_fit_even_if_the_compiler_refuses_the_first(compiler, capsys, factor):
    compiler.factor = factor
    asked = ("--config=paper_3b", "--tpu=v5e-16", "--config.engine.slots=500")
    found = report(capsys, *asked, "--fit")
    assert found["fits"] and found["tpu"] == "v5e-16" and (compiler.calls > 1) == (factor > 1.5)
    again = report(capsys, *asked, *found["flags"])
    assert again["fits"] and again["peak_bytes_per_chip"] == found["peak_bytes_per_chip"]


def test_a_slice_smaller_than_the_mesh_still_gets_a_suggestion(compiler, capsys):
    found = report(capsys, "--config=paper_7b", "--tpu=v6e-1", "--fit")
    assert (found["fits"], found["mesh"], found["suggestion"]["fits"]) == (False, {"data": 1, "model": 1}, True)


def test_nothing_fits_unless_the_compiler_says_so(compiler, capsys):
    compiler.factor = 1000
    found = report(capsys, "--config=paper_3b", "--tpu=v6e-16", "--fit")
    assert (found["fits"], found["source"], found["suggestion"]) == (False, "compiler", None)
    assert found["peak_bytes_per_chip"] > found["hbm_bytes_per_chip"] and compiler.calls <= 7


@pytest.mark.parametrize(
    ("tpu", "named"),
    [("v5p-12", "v5p-8, v5p-16"), ("a100-40gb-3", "a100-40gb-2"), ("v100", "a100-4"), ("v5p-32", "jax[tpu]")],
)
def test_an_unknown_slice_or_a_missing_compiler_is_one_clear_error(monkeypatch, capsys, tpu, named):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "libtpu" and find_spec(name, *rest))
    assert main(["plan", "--config=paper_7b", f"--tpu={tpu}", "--fit"]) == 1
    assert named in capsys.readouterr().err.splitlines()[-1]


def test_without_the_compiler_a_step_is_priced_and_not_said_to_fit(monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "libtpu" and find_spec(name, *rest))
    found = report(capsys, "--config=paper_7b", "--tpu=v5p-16", "--turn-tokens=77", "--config.questions_per_step=8")
    assert (found["fits"], found["source"], found["mesh"]) == (None, "arithmetic", {"data": 8, "model": 1})
    assert min(found["priced_seconds"][phase] for phase in ("sample", "update", "step")) > 0
    text = _describe("paper_7b", found)
    assert "may fit v5p-16: at least" in text and f"priced at {found['priced_seconds']['step']:.0f} s" in text
    assert "77 in a turn and 450 from a search" in text


def test_gpus_that_are_too_small_get_a_suggestion_of_more_gpus(compiler, capsys):
    found = report(capsys, "--config=paper_7b", "--gpu=a100-40gb")
    assert (found["tpu"], found["fits"], found["suggestion"]["tpu"]) == ("a100-40gb-1", False, "a100-40gb-8")


def test_slices_are_named_as_google_names_them():
    assert [find_slice(name).chips for name in ("v4-64", "v5p-32", "v5e-16", "V6E-32")] == [32, 16, 16, 32]
    assert find_slice("v6e-8") == Slice("v6e", "2x4") and find_slice("v6e-8").chips_per_host == 8
    assert [find_slice(name).name for name in ("t4", "A100-4", "a100-40gb-4")] == ["t4-1", "a100-4", "a100-40gb-4"]


class Chip:
    """Of a v5e-16, whose hosts each have a 2 x 2 square."""

    platform, device_kind, core_on_chip = "tpu", "TPU v5 lite", 0

    def __init__(self, number):
        y, x = divmod(number, 4)
        self.id, self.coords, self.process_index = number, (x, y, 0), y // 2 * 2 + x // 2


def test_the_model_axis_stays_inside_one_host(monkeypatch):
    monkeypatch.setattr("mrsearch_jax.model.sharding.Mesh", lambda grid, names: grid)
    chips = [Chip(number) for number in range(16)]
    for model in (1, 2, 4):
        grid = make_mesh(0, model, chips)
        assert {chip.id for chip in grid.flat} == set(range(16))
        assert all(len({chip.process_index for chip in row}) == 1 for row in grid)
    assert [chip.coords[:2] for chip in grid[0]] == [(0, 0), (0, 1), (1, 1), (1, 0)]  # a ring
    with pytest.raises(UserError, match="devices of one host, 4"):
        make_mesh(0, 8, chips)


def test_without_remat_the_estimate_counts_what_the_backward_pass_keeps():
    architecture = dataclasses.replace(plan.architecture_of(load_config("paper_3b")), layers=3, vocabulary=64)
    decoder = jax.eval_shape(lambda: Decoder(architecture, "bfloat16", nnx.Rngs(0)))

    def estimated(remat):
        config = {"engine.remat": remat, "engine.micro_batch_tokens": 8192, "mesh.data": 1, "mesh.model": 1}
        arrays = plan.largest_arrays(freeze(load_config("paper_3b", config)), architecture, find_slice("h100"))
        return arrays["updating"]["activations"]

    def kept(remat, tokens):
        ids = np.zeros((1, tokens), int)
        with jax.set_mesh(make_mesh(1, 1)):
            pullback = jax.eval_shape(lambda d: jax.vjp(lambda d: d(ids, ids, remat), d)[1], decoder)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pullback) if x.shape[:1] == (3,))

    for remat in (True, False):  # the difference leaves the weights out
        assert estimated(remat) == pytest.approx(kept(remat, 2 * 8192) - kept(remat, 8192), rel=0.01)
