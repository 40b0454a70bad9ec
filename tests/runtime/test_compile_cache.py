"""The persistent compilation cache: where it is, and that it changes nothing but time."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.version import Version
from servers import free_ports

from mrsearch_jax.runtime import compile_cache

FOLDER = "JAX_COMPILATION_CACHE_DIR"
needs_new_jax = pytest.mark.skipif(
    Version(metadata.version("jax")) < Version("0.11.2"), reason="this JAX cannot cache programs with callbacks"
)


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    """Returns the variables that a process has once it has chosen its cache, before it imports JAX."""

    def choose(**variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)} | variables)
            patch.setattr(compile_cache, "_FIRST_WITH_CALLBACKS", Version("0"))
            patch.delitem(sys.modules, "jax", raising=False)
            compile_cache.use_compile_cache()
            return {name: value for name, value in os.environ.items() if name.startswith("JAX")}

    return choose


def test_it_is_private_and_limited_and_the_users_setting_wins(chosen, tmp_path):
    own = chosen()
    assert own[FOLDER] == str(folder := tmp_path / "mrsearch/compiled") and folder.stat().st_mode & 0o777 == 0o700
    assert int(own["JAX_COMPILATION_CACHE_MAX_SIZE"]) > 0
    assert chosen(**{FOLDER: "/mine"}) == {FOLDER: "/mine"}
    assert chosen(JAX_COMPILATION_CACHE_MAX_SIZE="7")["JAX_COMPILATION_CACHE_MAX_SIZE"] == "7"


def test_a_folder_that_others_can_write_or_that_cannot_be_made_is_not_used(chosen, tmp_path):
    Path(chosen()[FOLDER]).chmod(0o777)
    (tmp_path / "file").touch()
    assert chosen() == chosen(XDG_CACHE_HOME=str(tmp_path / "file")) == {}


IDEA = """
import jax
from mrsearch_jax import load_config

def note(event, **_):
    if event.endswith("cache_hits"):
        print("a hit", flush=True)

def loss(batch, log_probs, config):
    return -SCALE * log_probs

def get_config():
    jax.monitoring.register_event_listener(note)
    sizes = {"steps": 1, "questions_per_step": 2, "group_size": 2, "episodes": 1, "ppo.mini_batches": 1, "mesh.data": 0}
    return load_config("demo", sizes | {"ppo.loss": loss, "warm_start.steps": 0, "data.eval": ""})
"""


@pytest.fixture
def train(tmp_path):
    """Takes a step in new processes. Returns its gradient's norm, and how many programs host 0 found in the cache."""

    def run(scale, hosts=1):
        (idea := tmp_path / "idea.py").write_text(IDEA.replace("SCALE", scale))
        workdir = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
        base = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
        base |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "JAX_NUM_CPU_DEVICES": "1"}
        base |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        job = {"MRSEARCH_COORDINATOR": f"127.0.0.1:{free_ports(1)[0]}", "MRSEARCH_HOSTS": str(hosts)}
        command = [sys.executable, "-m", "mrsearch_jax", "train", f"--config={idea}", f"--workdir={workdir}"]
        environments = [base | job | {"MRSEARCH_HOST": str(host)} for host in range(hosts)] if hosts > 1 else [base]
        processes = [subprocess.Popen(command, env=each, stdout=subprocess.PIPE, text=True) for each in environments]
        outputs = [process.communicate(timeout=600)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * hosts
        return json.loads((workdir / "metrics.jsonl").read_text())["grad_norm"], outputs[0].count("a hit")

    return run


@needs_new_jax
@pytest.mark.slow
def test_a_second_start_hits_it_and_an_edited_loss_or_damage_costs_only_time(train, tmp_path):
    norm, _ = train("1.0")
    again, hits = train("1.0")
    edited, edited_hits = train("2.0")
    assert again == norm and edited == pytest.approx(2 * norm) and edited_hits == hits - 1
    for file in (tmp_path / "cache/mrsearch/compiled").glob("*-cache"):
        file.write_bytes(file.read_bytes()[:100])
    assert train("1.0") == (norm, 0)


@needs_new_jax
@pytest.mark.slow
def test_two_hosts_take_the_same_step_from_it(train):
    (norm, first_hits), (again, hits) = train("1.0", hosts=2), train("1.0", hosts=2)
    assert again == norm > 0 and hits > first_hits
