"""What a slice's hosts do before the job: they wait for each other, and keep what they have fetched."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import free_ports

from mrsearch_jax.cloud import barrier
from mrsearch_jax.errors import Outage

# Preparing takes until the test says so. The barrier is the real one.
PYTHON = """
[[ $2 == *barrier ]] && exec python3 "$@"
until [[ -e ~/prepared || -e ~/no-room ]]; do sleep 0.05; done
if [[ -e ~/no-room ]]; then echo "wiki-18 needs more room"; exit 1; fi"""


@pytest.fixture
def supervise(cloud):
    """Begins to supervise a training job on two hosts, which note each `mrsearch` command that they reach."""
    file = cloud.checkout / "mrsearch_jax/cloud/barrier.py"
    file.write_text(file.read_text().replace(f"PORT = {barrier.PORT}", f"PORT = {free_ports(1)[0]}"))
    cloud.provide("python", PYTHON)
    cloud.provide("mrsearch", 'echo "$1" >>~/commands')

    def begin(*flags):
        process = cloud.begin("tpu.sh", "supervise", "pod", "--tpu=v5p-16", *flags, "--", "mrsearch", "train")
        assert any("has started" in line for line in process.stderr)
        return process

    return begin


def log(cloud, host):
    return (cloud.home(host) / ".mrsearch/job.log").read_text()


@pytest.mark.parametrize(("route", "early", "late"), [("queued", 0, 1), ("mig", 1, 0)])
def test_no_host_goes_on_until_all_are_prepared(cloud, supervise, route, early, late):
    process = supervise(f"--route={route}")
    (cloud.home(early) / "prepared").touch()
    cloud.until(lambda: "Waiting" in log(cloud, early))
    calls = len((cloud.folder / "calls").read_text().splitlines())
    cloud.until(lambda: len((cloud.folder / "calls").read_text().splitlines()) > calls + 12)  # three more looks
    assert not (cloud.home(early) / "commands").exists()
    (cloud.home(late) / "prepared").touch()
    assert "retry" not in cloud.finish(process).stderr
    assert [(cloud.home(host) / "commands").read_text() for host in (0, 1)] == ["check\ntrain\n"] * 2


def test_a_host_that_cannot_prepare_ends_the_wait_of_the_others(cloud, supervise):
    process = supervise()
    (cloud.home(0) / "prepared").touch()
    (cloud.home(1) / "no-room").touch()
    assert "host 1: wiki-18 needs more room" in cloud.finish(process, code=1).stderr
    assert (cloud.home(0) / ".mrsearch/code").read_text() == "143\n" and not (cloud.home(0) / "commands").exists()


def test_many_hosts_pass_together_and_a_missing_one_is_named(monkeypatch):
    monkeypatch.setattr(barrier, "_POLL_SECONDS", 0.01)
    [port] = free_ports(1)

    def arrive(host, seconds=60):
        return pool.submit(barrier.Barrier("127.0.0.1", port, 8, host, seconds).wait)

    with ThreadPoolExecutor(8) as pool:
        waiting = [arrive(host) for host in range(1, 7)]
        with pytest.raises(Outage, match=r"hosts \[(\d, )*7\] were not prepared after 0.5 s"):
            arrive(0, seconds=0.5).result()
        waiting.append(arrive(0))
        with socket.socket() as stranger:  # such as a port scanner
            if stranger.connect_ex(("127.0.0.1", port)) == 0:
                stranger.sendall(b"GET / HTTP/1.1")
        assert not any(each.done() for each in waiting)
        assert [each.result() for each in [arrive(7), *waiting]] == [None] * 8


def test_a_restarted_job_finds_what_the_last_one_put_in_shared_memory(cloud):
    job = "[[ -e ~/shm/wiki ]] && exit; mkdir -p ~/shm/wiki; echo fetch >>~/fetches; exit 3"
    cloud.tpu("supervise", "pod", "--tpu=v5p-8", "--", "bash", "-c", job)
    assert (cloud.home(0) / "fetches").read_text() == "fetch\n"
