"""The compilation cache that the launcher gives a slice, and what JAX does with it."""

import json
import re
import subprocess
import sys

import pytest
from bucket import running_bucket
from servers import free_ports

from mrsearch_jax.cloud.jobs import compilation_cache

FOLDER = "JAX_COMPILATION_CACHE_DIR"


@pytest.fixture(autouse=True)
def without_a_cache_of_the_user_s(monkeypatch):
    monkeypatch.delenv(FOLDER, raising=False)


@pytest.mark.parametrize(
    ("job", "bucket"),
    [
        ("mrsearch train --fork-from=gs://theirs/run --workdir=gs://mine/run", "mine"),
        ("mrsearch train --workdir gs://mine/mrsearch", "mine"),
        ("mrsearch eval --model=gs://theirs/run --out=gs://mine/scores", "mine"),
        ("launch/table1.sh --folder=gs://mine/tables", "mine"),
        ("bash -c 'mrsearch train --workdir=\"gs://mine/run\"'", "mine"),
        ("bash -c 'mrsearch train --workdir=gs://of-$USER/run'", None),
        ("mrsearch eval --model=gs://theirs/run", None),
        ("mrsearch train --workdir=runs/mine", None),
        # The cache would lie inside a run.
        ("mrsearch train --workdir=gs://mine", None),
        ("mrsearch train --workdir=gs://mine/", None),
        ("mrsearch train --workdir=gs://mine/mrsearch-compiled", None),
        ("mrsearch eval --model=gs://mine --out=gs://mine/scores", None),
    ],
)
def test_it_is_in_the_bucket_that_the_job_writes_to_and_in_no_run(job, bucket):
    expected = bucket and f"gs://{bucket}/mrsearch-compiled/me"
    assert compilation_cache(job.split(), "me").get(FOLDER) == expected


def test_each_user_has_one_and_their_own_setting_wins(cloud):
    cloud.tpu("create", "pod", "--tpu=v5p-8")
    cloud.tpu("install", "pod")
    assert "--python 3.13" in (cloud.home(0) / "uv.log").read_text()  # whose JAX caches programs with callbacks

    def variables(run="run", **exported):
        job = ["bash", "-c", "env | grep ^JAX_ | sort >~/jax", f"--workdir=gs://b/{run}"]
        cloud.tpu("start", "pod", "--", *job, **exported)
        cloud.until((cloud.home(0) / ".mrsearch/code").exists)
        return (cloud.home(0) / "jax").read_text().split()

    folder, limit = variables(MRSEARCH_SIGNING_KEY="mine", JAX_COMPILATION_CACHE_MAX_SIZE="1000")
    assert re.fullmatch(f"{FOLDER}=gs://b/mrsearch-compiled/[0-9a-f]{{16}}", folder)
    assert limit == "JAX_COMPILATION_CACHE_MAX_SIZE=-1"
    assert variables("another", MRSEARCH_SIGNING_KEY="mine")[0] == folder
    assert variables(MRSEARCH_SIGNING_KEY="a colleague's")[0] != folder
    assert variables(**{FOLDER: "gs://other/cache"}) == [f"{FOLDER}=gs://other/cache", limit]
    assert variables(**{FOLDER: "/mnt/shared"}) == [f"{FOLDER}=/mnt/shared"]
    assert "JAX_ENABLE_COMPILATION_CACHE=false" in variables(JAX_ENABLE_COMPILATION_CACHE="false")


HOST = """
import json, sys
import jax, tensorstore
from jax._src import cache_key
from mrsearch_jax.runtime import job, multihost, paths

# A cache key holds the topology. A TPU's is that of the whole slice, but a CPU's differs from host to host.
cache_key._hash_accelerator_config = cache_key._hash_devices
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))

def command():
    gathered = multihost.gather(job.host_number())
    # JAX has made the bucket's client by now. That must not remember listings, since TensorStore writes past it.
    folder = paths.as_path(f"gs://runs/{sys.argv[1]}-{job.host_number()}")
    (folder / "first").write_text("")
    list(folder.iterdir())
    tensorstore.KvStore.open(f"{folder}/").result().write("second", b"").result()
    assert sorted(file.name for file in folder.iterdir()) == ["first", "second"]
    print(json.dumps([gathered, events.count("compile_requests_use_cache"), events.count("cache_hits")]))

job.run(command, find_hosts=False)
"""


@pytest.mark.slow
def test_after_a_preemption_no_host_compiles_again(tmp_path):
    def run_two_hosts(name):
        variables = bucket.environment(tmp_path) | compilation_cache(["--workdir=gs://runs/run"], "me")
        variables |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_RAISE_PERSISTENT_CACHE_ERRORS": "true"}
        variables |= {"MRSEARCH_COORDINATOR": f"127.0.0.1:{free_ports(1)[0]}", "MRSEARCH_HOSTS": "2"}
        variables |= {"JAX_NUM_CPU_DEVICES": "1", "JAX_ENABLE_COMPILATION_CACHE": "true"}
        command = [sys.executable, "-c", HOST, name]
        hosts = [subprocess.Popen(command, env=variables | {"MRSEARCH_HOST": n}, stdout=subprocess.PIPE) for n in "01"]
        try:
            return [json.loads(host.communicate(timeout=300)[0].splitlines()[-1]) for host in hosts]
        finally:
            for host in hosts:
                host.kill()

    with running_bucket() as bucket:
        (_, programs, hits), _ = run_two_hosts("before")
        assert programs > 0 and hits == 0
        assert run_two_hosts("after") == [[[0, 1], programs, programs]] * 2
