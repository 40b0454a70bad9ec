"""Real questions and real E5, searched on the devices. Every hit must be FAISS's."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import closing

import pytest
from servers import free_ports
from whole_runs import CONFIG

from mrsearch_jax import Trainer, UserError, load_policy
from mrsearch_jax.cli import main
from mrsearch_jax.search import SearchOptions, build_index, open_retriever
from mrsearch_jax.workdir.formats import read_trajectories

AGENT = """
def agent(play):
    call = yield from play.generate(play.chat.opening("?"))
    call.action, call.argument = "search", f"{play.question.question} {call.text}"
    call = yield from play.generate(call.context + (yield from play.use("search", call.argument)))
    yield from play.finish(call.text)
"""


@pytest.fixture(scope="module")
def fields(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    with (real_data / "corpus.jsonl").open() as lines:
        (folder / "corpus.jsonl").write_text("".join(itertools.islice(lines, 300)))
    build_index(str(folder / "corpus.jsonl"), str(folder / "index"), SearchOptions(encoder="intfloat/e5-small-v2"))
    (folder / "agent.py").write_text(AGENT)
    questions = str(real_data / "test/nq.jsonl")
    return {
        **{"search": str(folder / "index"), "data.corpus": "", "data.train": questions, "data.eval": questions},
        **{"search_options.on_devices": True, "agent.name": f"{folder}/agent.py:agent", "episodes": 1},
        **{"warm_start.steps": 0, "steps": 1, "mesh.data": 0, "mesh.model": 2, "logged_trajectories": 20},
    }


def assert_hits_are_those_of_faiss(trajectories, index):
    calls = [call for each in trajectories for call in each.turns() if call.hits]
    assert len(calls) == len(trajectories) > 0
    with closing(open_retriever(index)) as faiss:
        expected = faiss.search([call.argument for call in calls], len(calls[0].hits))
    assert [[(h.id, h.score) for h in call.hits] for call in calls] == [
        [(h.id, h.score) for h in hits] for hits in expected
    ]


@pytest.mark.long
def test_two_hosts_train_and_one_evaluates_and_asks(fields, tmp_path):
    flags = [f"--config={CONFIG}", f"--workdir={tmp_path}", *(f"--config.{k}={v}" for k, v in fields.items())]
    job = {"MRSEARCH_COORDINATOR": f"127.0.0.1:{free_ports(1)[0]}", "MRSEARCH_HOSTS": "2", "JAX_NUM_CPU_DEVICES": "2"}
    job["OMP_NUM_THREADS"] = "1"  # or the idle threads of two encoders spin against each other
    command = [
        sys.executable,
        "-m",
        "mrsearch_jax",
        "train",
        *flags,
        "--config.data.eval=",
        "--config.deterministic=false",
    ]
    hosts = [subprocess.Popen(command, env=os.environ | job | {"MRSEARCH_HOST": host}) for host in "01"]
    try:
        assert [host.wait(600) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["grad_norm"] > 0
    trained = [each for _, each in read_trajectories(tmp_path / "trajectories/000001.jsonl")]

    flags = [f"--config.data.eval={fields['data.eval']}", "--config.search_options.device_dtype=int8", "--limit=40"]
    assert main(["eval", f"--model={tmp_path}", f"--out={tmp_path}/eval", *flags, "--config.deterministic=true"]) == 0
    evaluated = [each for _, each in read_trajectories(tmp_path / "eval/trajectories.jsonl")]
    with load_policy(tmp_path) as policy:
        assert policy._eval_model._sampler.index.rows == 300
        asked = policy.ask("who wrote the hobbit")
    assert len(trained) == 20 and len(evaluated) == 40
    assert_hits_are_those_of_faiss([*trained, *evaluated, asked], fields["search"])


@pytest.mark.slow
def test_an_index_without_vectors_is_refused(warm_config):
    with pytest.raises(UserError, match="on_devices needs a flat dense index"):
        Trainer(warm_config({"search_options.on_devices": True}))
