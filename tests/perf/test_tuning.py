"""`mrsearch check` finds the faster path, and `train` takes its flags."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mrsearch_jax import load_config
from mrsearch_jax.cli import main
from mrsearch_jax.model.attention import plain
from mrsearch_jax.model.cache import CachedDecoder
from mrsearch_jax.perf.check import Trial
from mrsearch_jax.perf.tuning import Timing, Tuner, _attempt
from mrsearch_jax.train import command

SMALL = ["--config.mesh.data=1", "--config.engine.slots=8", "--config.engine.prefill_tokens=16"]


def tune(monkeypatch, tmp_path, is_slow):
    """A pass for which `is_slow(groups)` holds is given far more work."""
    one_pass = CachedDecoder.one_pass

    def slowed(self, cache, *groups):
        cache, states = one_pass(self, cache, *groups)
        if is_slow(groups):
            waste = jax.lax.fori_loop(0, 20, lambda _, x: jnp.sin(x), jnp.full(2**17, states.sum()))
            cache = jax.tree.map(lambda pool: pool.at[0, 0].add(waste.sum() > 1e9), cache)
        return cache, states

    monkeypatch.setattr(CachedDecoder, "one_pass", slowed)
    monkeypatch.setattr(Trial, "parts", lambda _: [])
    assert main(["check", "--config=demo", *SMALL, f"--tuned={tmp_path}/flags"]) == 0
    return (tmp_path / "flags").read_text()


@pytest.mark.parametrize(
    ("is_slow", "flags"),
    [
        (lambda groups: len(groups) == 2, ""),
        (lambda groups: groups[-1].tokens.shape[2] > 1, "--config.engine.mixed_passes=True\n"),
    ],
    ids=["mixed passes", "passes of prefill"],
)
def test_it_picks_the_path_that_is_not_slowed(is_slow, flags, monkeypatch, tmp_path, capsys):
    assert tune(monkeypatch, tmp_path, is_slow) == flags
    assert "a step is projected at" in (printed := capsys.readouterr().out) and flags.strip() in printed

    def train(config, *_):
        raise SystemExit(config.engine.mixed_passes)

    monkeypatch.setattr(command, "train", train)
    with pytest.raises(SystemExit) as end:
        main(["train", "--config=demo", f"--workdir={tmp_path}/run", f"--tuned={tmp_path}/flags"])
    assert end.value.code == bool(flags)


def test_a_candidate_that_fails_or_computes_something_else_is_never_picked():
    ones = np.ones(4)
    own = Timing(1.0, [ones, ones])
    results = [[ones, ones], [ones, 1.2 * ones], [np.nan * ones, ones]]
    candidates = [*(lambda _, values=values: Timing(0.1, values) for values in results), lambda _: 1 / 0]
    assert [_attempt(measure, None, own).seconds for measure in candidates] == [0.1, np.inf, np.inf, np.inf]


def nan_states(one_pass, model, cache, prefilled, decoded):
    cache, states = one_pass(model, cache, prefilled, decoded)
    return cache, states * np.nan


def lost_prefill(one_pass, model, cache, prefilled, decoded):
    return one_pass(model, cache, decoded)


@pytest.mark.parametrize("fault", [nan_states, lost_prefill])
def test_a_fault_in_mixed_passes_alone_is_found(fault, monkeypatch):
    one_pass = CachedDecoder.one_pass

    def broken(model, cache, *groups):
        return fault(one_pass, model, cache, *groups) if len(groups) == 2 else one_pass(model, cache, *groups)

    monkeypatch.setattr(CachedDecoder, "one_pass", broken)
    monkeypatch.setattr(Tuner, "_updating", lambda *_: Timing(0.0, []))
    trial = Trial(load_config("demo", SMALL), None)
    tuner = Tuner(trial.sized, trial.architecture)
    assert "engine.mixed_passes=True failed or computed other values" in tuner.run(1e4) and not tuner.flags


def test_a_wrong_gradient_is_found_and_a_right_one_with_other_rows_is_not(monkeypatch):
    trial = Trial(load_config("demo", {"mesh": {"data": 1, "model": 2}, "engine.split_rows": True}), None)
    tuner = Tuner(trial.sized, trial.architecture)
    own = tuner._updating(tuner.config)
    other = tuner.config.with_values({"engine.split_rows": False, "engine.micro_batch_tokens": 0})
    assert _attempt(tuner._updating, other, own).seconds < np.inf
    monkeypatch.setattr(plain._blockwise, "bwd", lambda saved, d_out: plain._backward(saved, d_out / 2))
    assert _attempt(tuner._updating, other, own).seconds == np.inf
