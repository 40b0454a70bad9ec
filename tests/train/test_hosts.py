"""Two processes of two devices each as the hosts of a job, against one process on one device.

The run of small_run.py goes through four launches, each taking up what the one before left:
step 1 on a 4 x 1 mesh, until a search fails; step 2 on a 2 x 2 mesh and in a bucket, until SIGTERM;
a save that SIGKILL cuts short; and the other steps in one process.
"""

import hashlib
import json
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import scenarios
from bucket import running_bucket
from servers import free_ports
from whole_runs import checkpoint, damage, json_lines, metrics, train_command

from mrsearch_jax.cli import main
from mrsearch_jax.evaluate import eval_model, scoring

pytestmark = pytest.mark.slow
PATIENCE = 600  # seconds, before a launch counts as hanging
RUN = scenarios.IN_BUCKET.removeprefix("gs://runs/")


class Ended(NamedTuple):
    codes: list[int]
    logs: list[str]
    run: Path  # the workdir as it was then


@pytest.fixture(scope="module")
def bucket():
    with running_bucket() as bucket:
        yield bucket


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts")


@pytest.fixture(scope="module")
def launch(bucket, folder):
    (port,) = free_ports(1)  # the same for every launch, as in a script of several commands

    @contextmanager
    def launch(scenario, hosts=2):
        """Yields the processes, and a function that waits for their end."""
        logs, processes = [folder / f"{scenario}-{host}.log" for host in range(hosts)], []

        def wait():
            codes = [process.wait(PATIENCE) for process in processes]
            return Ended(codes, [log.read_text() for log in logs], bucket.download(RUN, folder / scenario))

        with ExitStack() as stack:
            for host, log in enumerate(logs):
                variables = bucket.environment(folder / f"home-{host}") | {"JAX_NUM_CPU_DEVICES": "2"}
                if hosts > 1:
                    variables |= {"MRSEARCH_COORDINATOR": f"127.0.0.1:{port}", "MRSEARCH_HOSTS": str(hosts)}
                    variables |= {"MRSEARCH_HOST": str(host)}
                command = [sys.executable, scenarios.__file__, scenario, folder]
                output = stack.enter_context(log.open("w"))
                process = subprocess.Popen(command, env=variables, stdout=output, stderr=subprocess.STDOUT)
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            yield processes, wait

    return launch


@pytest.fixture(scope="module")
def alone(small_runs):
    return small_runs / "finished"


@pytest.fixture(scope="module")
def faulted(launch, small_runs, folder):
    shutil.copytree(small_runs / "warm", folder / "run")
    with launch("slow_then_faulty") as (_, wait):
        return wait()._replace(run=folder / "run")


@pytest.fixture(scope="module")
def stopped(launch, faulted, bucket, folder):
    bucket.upload(faulted.run, RUN)
    damage(later := shutil.copytree(faulted.run / "checkpoints/1", folder / "damaged"))
    bucket.upload(later, f"{RUN}/checkpoints/2")
    with launch("stuck_in_a_search") as (processes, wait):
        deadline = time.monotonic() + PATIENCE
        while not (folder / "stuck").exists() and processes[0].poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        processes[1].terminate()
        return wait()


@pytest.fixture(scope="module")
def killed(launch, stopped, bucket):
    with launch("refusals_evaluation_and_a_save") as (processes, wait):
        bucket.after_upload = lambda name: "checkpoints/3/default/ocdbt.process_1" in name and processes[1].kill()
        return wait()


@pytest.fixture(scope="module")
def finished(launch, killed):
    with launch("alone_to_the_end", hosts=1) as (_, wait):
        return wait()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def digests(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def assert_same_state(ours, theirs, step):
    """Within a thousandth of how far each part has moved since step 0."""
    start, expected, found = checkpoint(theirs, 0), checkpoint(theirs, step), checkpoint(ours, step)
    assert found.keys() == expected.keys()
    assert found["policy.optimizer.count"] == 2 * step
    for part in ("policy.weights.", "policy.optimizer.mu.", "policy.optimizer.nu."):
        a, b, c = (
            np.concatenate([state[name].ravel() for name in start if name.startswith(part)])
            for state in (start, expected, found)
        )
        assert np.linalg.norm(c - b) < 1e-3 * np.linalg.norm(b - a)


def assert_same_metrics(ours, theirs, steps):
    assert [row["step"] for row in metrics(ours)] == list(range(steps + 1))
    for found, expected in zip(metrics(ours)[1:], metrics(theirs)[1:], strict=False):
        for name in ("reward", "searches", "tokens", "entropy", "grad_norm"):
            assert found[name] == pytest.approx(expected[name], rel=1e-3), (found["step"], name)


def test_two_hosts_train_as_one_does_though_one_is_slow(faulted, alone):
    assert_same_metrics(faulted.run, alone, 1)
    assert metrics(faulted.run)[1]["zero_advantage_share"] < 1
    assert "step 1:" in faulted.logs[0]
    assert "step 1:" not in faulted.logs[1]
    assert len(names(faulted.run / "tensorboard")) == 2  # one for each start, and not for each host


def test_each_host_makes_only_its_own_searches(faulted, folder):
    rollouts = json_lines(faulted.run / "trajectories/000001.jsonl")
    for host, share in enumerate((rollouts[:10], rollouts[10:])):
        turns = [turn for rollout in share for episode in rollout["episodes"] for turn in episode["turns"]]
        asked = Counter(turn["argument"] for turn in turns if turn["action"] == "search")
        assert Counter(json_lines(folder / f"searches-{host}.jsonl")) == asked != Counter()


def test_a_search_fault_on_one_host_ends_both_with_the_cause_and_a_checkpoint(faulted):
    assert faulted.codes == [1, 1], faulted.logs
    assert "resumes after step 1.\nmrsearch: error: on host 1: the index went away\n" in faulted.logs[0]
    assert "mrsearch: error: the index went away\n" in faulted.logs[1]
    assert checkpoint(faulted.run, 1)["policy.optimizer.count"] == 2


def test_sigterm_to_one_host_ends_both_while_the_other_waits_for_a_search(stopped):
    assert stopped.codes == [130, 130], stopped.logs
    assert "resumes after step 2." in stopped.logs[0]
    assert not (stopped.run / ".lease").exists()


def test_a_run_resumes_on_another_mesh_with_its_optimiser(stopped, alone, small_runs):
    assert "Resuming after step 1." in stopped.logs[0]
    assert_same_metrics(stopped.run, alone, 2)
    assert_same_state(stopped.run, small_runs / "step_2", 2)


def test_two_hosts_set_a_damaged_checkpoint_in_a_bucket_aside(stopped, folder):
    assert ["checkpoints/2 is damaged" in log for log in stopped.logs] == [True, False]
    assert names(stopped.run / "checkpoints") == ["0", "1", "2", "2.damaged"]
    assert digests(stopped.run / "checkpoints/2.damaged") == digests(folder / "damaged")


def test_the_files_of_every_host_have_checksums(stopped):
    found = digests(stopped.run / "checkpoints/2")
    del found["checksums.json"], found["commit_success.txt"], found["_CHECKPOINT_METADATA"]
    assert json.loads((stopped.run / "checkpoints/2/checksums.json").read_text())["files"] == found
    assert any("process_1" in name for name in found)


def test_a_host_that_dies_during_a_save_ends_the_other_as_a_crash(killed):
    """Before that, the launch has met each refusal of hosts that do not make one job."""
    assert killed.codes[1] == -9, killed.logs
    assert killed.codes[0] not in (0, 1, 130), killed.logs
    assert (killed.run / "checkpoints/3").exists()
    assert not (killed.run / "checkpoints/3/commit_success.txt").exists()


def test_one_host_finishes_the_run_from_the_last_whole_checkpoint(finished, alone, folder):
    assert finished.codes == [0], finished.logs
    assert "Resuming after step 2." in finished.logs[0]
    assert_same_metrics(finished.run, alone, 5)
    assert_same_state(finished.run, alone, 5)
    assert names(finished.run / "checkpoints") == ["0", "2.damaged", "5"]
    assert len(json_lines(finished.run / "trajectories/000005.jsonl")) == 20
    assert b"grad_norm" in max((finished.run / "tensorboard").iterdir()).read_bytes()
    assert (finished.run / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert (folder / "exported/model.safetensors").exists()


def test_hosts_share_out_the_demonstrations_of_a_warm_start(killed, folder):
    expected = scenarios.warm_started()
    for host in (0, 1):
        np.testing.assert_allclose(np.load(folder / f"warm-{host}.npy"), expected, atol=1e-4)


def test_an_evaluation_is_the_same_on_two_hosts_and_after_an_interruption(killed, alone, bucket, tmp_path, monkeypatch):
    starts = []

    def run(step, *fields, parts):
        def play(*arguments, real=eval_model._InEngine.run):
            starts.append(arguments[-1])
            if len(starts) > parts:
                raise KeyboardInterrupt
            return real(*arguments)

        starts.clear()
        with monkeypatch.context() as patch:
            patch.setattr(eval_model._InEngine, "run", play)
            flags = [f"--config.{field}" for field in ("mesh.data=1", "engine.slots=8", *fields)]
            return main(["eval", f"--model={model}/checkpoints/{step}", f"--out={out}", "--limit=21", *flags])

    model, out = shutil.copytree(alone, tmp_path / "run"), tmp_path / "out"
    monkeypatch.setattr(scoring, "_WAVES", 1)
    assert (run(0, parts=1), starts) == (130, [0, 8])
    assert (run(0, "agent.top_k=1", parts=0), starts) == (130, [0])
    (model / "checkpoints/0").rename(model / "checkpoints/kept")
    (model / "checkpoints/5").rename(model / "checkpoints/0")  # other weights under the same name
    assert (run(0, parts=0), starts) == (130, [0])
    shutil.rmtree(model / "checkpoints/0")
    (model / "checkpoints/kept").rename(model / "checkpoints/0")
    assert (run(0, parts=2), starts) == (0, [8, 16])

    of_two = bucket.download("out", tmp_path / "of_two")
    assert names(out) == names(of_two) == ["results.json", "trajectories.jsonl"]
    assert json_lines(out / "trajectories.jsonl") == json_lines(of_two / "trajectories.jsonl")
    ours, theirs = (json.loads((place / "results.json").read_text()) for place in (out, of_two))
    assert ours["datasets"] == theirs["datasets"]
    assert ours["datasets"]["world"]["count"] == 21
    assert ours["settings"]["weights"] == theirs["settings"]["weights"]


def test_hosts_end_well_on_a_finished_run(launch, alone, folder):
    shutil.copytree(alone, folder / "done")
    with launch("nothing_left_to_do") as (_, wait):
        codes, logs, _ = wait()
    assert codes == [0, 0], logs
    assert ["held-out EM" in log for log in logs] == [True, False]


def test_a_fault_outside_the_step_ends_a_host_that_waits_in_a_collective(launch):
    with launch("fault_outside_the_step") as (_, wait):
        codes, logs, _ = wait()
    assert codes == [1, 1], logs
    assert "mrsearch: error: on host 1: " in logs[0]
    assert all("absent.jsonl" in log and "Traceback" not in log for log in logs)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (("127.0.0.1:{port}", "2", ""), "MRSEARCH_HOST from 0 to N-1"),
        (("127.0.0.1:{port}", "2", "2"), "MRSEARCH_HOST from 0 to N-1"),
        (("127.0.0.1", "2", "0"), "MRSEARCH_COORDINATOR=HOST:PORT"),
        (("127.0.0.1:{port}", "2", "0"), "host 0 cannot listen"),
    ],
)
def test_a_job_that_is_badly_named_is_refused(values, cause, tmp_path, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for name, value in zip(("COORDINATOR", "HOSTS", "HOST"), values, strict=True):
            monkeypatch.setenv(f"MRSEARCH_{name}", value.format(port=taken.getsockname()[1]))
        assert main(train_command(tmp_path)) == 1
    assert cause in capsys.readouterr().err
