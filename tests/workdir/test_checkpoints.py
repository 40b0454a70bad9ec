"""Checkpoints of a few small arrays. tests/train/test_train.py has whole runs."""

import errno
import functools
import json
import os
import resource
import shutil
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest
from whole_runs import checkpoint, damage, flipped_bit, truncated, zeroed_block

from mrsearch_jax.cli import report_unraisable
from mrsearch_jax.config.fields import Config
from mrsearch_jax.errors import NoRoom, UserError
from mrsearch_jax.runtime import paths
from mrsearch_jax.workdir.best import best_steps
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.identity import Identity
from mrsearch_jax.workdir.logs import StoredLogs


def state(step, lora=False, frozen_seed=100):
    def drawn(seed):
        return jax.device_put(np.random.default_rng(seed).standard_normal(2000, np.float32))

    if not lora:
        return {"policy": {"weights": {"norm": drawn(step)}}, "reference": drawn(frozen_seed)}
    return {"policy": {"weights": {"norm": drawn(frozen_seed), "adapters": {"left": drawn(step)}}}}


def saved(run, steps, keep=2, **options):
    workdir = Workdir(run)
    workdir.begin(Identity(Config(), {}))
    for step in steps:
        workdir.save(step, state(step, **options), keep)
    return run


def assert_restores(run, step, **options):
    found = Workdir(run).restore(step, state(999, **options))
    jax.tree.map(np.testing.assert_array_equal, found, state(step, **options))


def kept(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("whole"), [0, 1, 2])


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


@pytest.mark.parametrize("how", [flipped_bit, zeroed_block, truncated, lambda data: b"", None])
def test_damage_to_any_file_is_found(how, whole, tmp_path, capsys):
    """None deletes the file."""
    files = [file.relative_to(whole) for file in (whole / "checkpoints/2").rglob("*") if file.is_file()]
    assert len(files) > 8
    for number, name in enumerate(files):
        file = (run := shutil.copytree(whole, tmp_path / str(number))) / name
        if how:
            file.write_bytes(how(file.read_bytes()))
        else:
            file.unlink()
        if file.parent.name == "2" and file.name != "checksums.json":  # Orbax's marks, which hold no state
            assert_restores(saved(run, [3], keep=2), 2)
            continue
        with pytest.raises(UserError, match=f"checkpoints/2 is damaged: .*{file.name} .*checkpoints/1"):
            Workdir(run).restore(2, state(0))
        assert Workdir(run).checkpoints.resume() == 1
        assert "checkpoints/2 is damaged" in capsys.readouterr().err
        assert kept(run) == ["0", "1", "2.damaged"]
    assert_restores(run, 1)


def test_what_is_set_aside_stays_and_takes_no_whole_checkpoints_place(run):
    for _ in range(2):
        damage(run / "checkpoints/2")
        Workdir(run).update({"finished": 2})
        assert Workdir(run).resume() == 1
        assert Workdir(run).read()["finished"] is None
        saved(run, [2])
    assert kept(run) == ["0", "1", "2", "2.damaged", "2.damaged-2"]
    assert_restores(run, 2)


def test_if_none_is_whole_nothing_is_touched(run):
    for step in (2, 1, 0):
        damage(run / f"checkpoints/{step}")
    with pytest.raises(UserError, match=r"checkpoints/2 is damaged.*No checkpoint is whole"):
        Workdir(run).checkpoints.resume()
    assert kept(run) == ["0", "1", "2"]


def test_without_lora_a_checkpoint_stands_alone(run):
    shutil.rmtree(run / "checkpoints/0")
    assert_restores(run, 2)


def test_under_lora_only_the_first_checkpoint_holds_the_frozen_weights_and_it_stays(tmp_path):
    run = saved(tmp_path, [3, 4, 5], keep=1, lora=True)  # as a fork does, it begins after step 0
    assert kept(run) == ["3", "5"]
    assert list(checkpoint(run, 5)) == ["policy.weights.adapters.left"]
    assert_restores(run, 5, lora=True)


@pytest.mark.parametrize("fault", ["damaged", "replaced", "deleted"])
def test_under_lora_other_frozen_weights_are_never_loaded(fault, tmp_path, capsys):
    run = saved(tmp_path / "run", [0, 1], lora=True)
    if fault == "damaged":
        damage(run / "checkpoints/0")
    else:
        shutil.rmtree(run / "checkpoints/0")
    if fault == "replaced":
        (saved(tmp_path / "other", [0], lora=True, frozen_seed=7) / "checkpoints/0").rename(run / "checkpoints/0")
    with pytest.raises(UserError, match=r"checkpoints/1 is damaged: it needs the frozen weights of .*checkpoints/0"):
        Workdir(run).restore(1, state(0, lora=True))
    with pytest.raises(UserError, match="checkpoints/1 is damaged"):
        Workdir(run).checkpoints.resume()
    saved(run, [2, 3], keep=1, lora=True)  # a trainer that is still running has the right ones
    assert "holds every weight again" in capsys.readouterr().err
    assert_restores(run, 3, lora=True)


def test_only_checkpoints_from_before_format_2_may_lack_checksums(run):
    for step in (0, 1, 2):
        (run / f"checkpoints/{step}/checksums.json").unlink()
    (run / "run.json").write_text(json.dumps({"format": 1, "config": {}, "inputs": {}}))
    assert_restores(run, 2)
    (run / "run.json").write_text(json.dumps({"format": 2, "config": {}, "inputs": {}, "checksums_from": 2}))
    assert Workdir(run).checkpoints.resume() == 1


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("size", [0, 300, 4000])
def test_a_save_that_fails_prunes_nothing_and_prints_nothing(size, run, monkeypatch, caplog):
    printed = []
    monkeypatch.setattr(
        sys, "unraisablehook", hook := functools.partial(report_unraisable, printed.append)
    )  # as the command does
    with files_limited_to(size), pytest.raises(NoRoom, match=r"cannot write .*checkpoints/3"):
        Workdir(run).save(3, [state(seed) for seed in range(40)], keep=1)  # many writes are under way when one fails
    assert Workdir(run).checkpoints.steps() == [0, 1, 2]
    assert_restores(saved(run, [3]), 3)
    assert kept(run) == ["0", "2", "3"]
    assert printed == caplog.records == [] and sys.unraisablehook is hook


def test_a_row_that_does_not_fit_leaves_no_half_and_is_written_later(tmp_path):
    file = tmp_path / "metrics.jsonl"
    with closing(StoredLogs([{"step": 0}], paths.as_path(tmp_path), 0, lambda: None)) as logs:
        with files_limited_to(20), pytest.raises(NoRoom, match=r"metrics\.jsonl"):
            logs.write(1, {"reward": 0.5})
        assert file.read_text() == '{"step": 0}\n'
        logs.write(2, {"reward": 1})
    assert [json.loads(line).get("reward") for line in file.read_text().splitlines()] == [None, 0.5, 1]


def test_files_that_belong_together_stay_as_they_were_on_a_full_disk(tmp_path, monkeypatch):
    def write(path, data, real=Path.write_bytes):
        real(path, data[:1])
        if path.name.startswith("b"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    paths.write_together({tmp_path / "a": "old", tmp_path / "b": "old"})
    monkeypatch.setattr(Path, "write_bytes", write)
    with pytest.raises(NoRoom, match="No space left on device"):
        paths.write_together({tmp_path / "a": "new", tmp_path / "b": "new"})
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a": "old", "b": "old"}


def test_each_evaluation_keeps_its_own_best():
    rows = [{"step": 1, "eval-until-2/em": 0.9}, {"step": 2, "eval-until-2/em": 0.8}]
    rows += [{"step": 3, "eval/em": None}, {"step": 4, "eval/em": 0.2}, {"step": 5, "eval/em": 0.3}]
    assert best_steps(rows, "eval/em", range(6)) == {1, 5}
    assert best_steps(rows, "-eval/em", range(6)) == {2, 4}
    assert best_steps(rows, "eval/em", [2, 3, 4]) == {2, 4}
