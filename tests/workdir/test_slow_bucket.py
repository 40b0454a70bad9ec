"""Training in a bucket that is slow or down. The run is a process, since storage clients read their address once."""

import json
import subprocess
import sys
import threading
import time

import pytest
from bucket import running_bucket
from whole_runs import train_command

from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.runtime.paths import bucket_errors
from mrsearch_jax.workdir.folder import Workdir

OUTAGE_SECONDS = 20  # gcsfs's six tries span at least 31


@pytest.mark.slow
def test_a_run_trains_on_during_a_save_outlives_an_outage_and_could_be_killed_at_any_point(small_runs, tmp_path):
    trained_on, outage, waits, snapshots = threading.Event(), [], [], []

    def before_request(method, path):
        if method == "POST" and "trajectories/000003" in path:
            trained_on.set()
        if method == "POST" and "checkpoints/2/default/ocdbt" in path:  # the save of step 2 needs step 3 to have ended
            waits.append(trained_on.wait(120))
        if method == "POST" and "trajectories/000004" in path and not outage:
            outage.append(time.monotonic())
        if outage and time.monotonic() < outage[0] + OUTAGE_SECONDS:
            return 503
        if method != "GET" and "checkpoints/" in path:
            snapshots.append(dict(bucket.objects))  # what a kill just now would leave
        return None

    with running_bucket() as bucket:
        bucket.upload(small_runs / "warm", "run")
        bucket.before_request = before_request
        flags = ["--config.data.eval=", "--config.keep_checkpoints=1", f"--config.search={small_runs}/warm/index"]
        command = [sys.executable, "-m", "mrsearch_jax", *train_command("gs://runs/run", *flags)]
        subprocess.run(command, env=bucket.environment(tmp_path), check=True, timeout=600)
        assert waits and all(waits) and outage
        assert json.loads(bucket.objects["run/metrics.jsonl"][0].splitlines()[-1])["step"] == 5

        resumed = []
        for number, objects in enumerate([*snapshots, dict(bucket.objects)]):
            bucket.objects = objects
            resumed.append(Workdir(bucket.download("run", tmp_path / str(number))).checkpoints.resume())
    assert resumed == sorted(resumed) and set(resumed) == {0, 2, 4, 5}


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        *((status, "Try again", Outage) for status in (408, 429, 500, 502, 503, 504)),
        (401, "Anonymous caller does not have storage.objects.get access", UserError),
        (401, "Invalid Credentials", UserError),
        (403, "Permission denied on the object 'a, 503'", UserError),
    ],
)
def test_a_bucket_that_stays_down_is_an_outage_and_no_mistake(status, message, kind):
    from gcsfs.retry import validate_response

    with pytest.raises(kind), bucket_errors("gs://runs/a"):
        validate_response(status, json.dumps({"error": {"code": status, "message": message}}), "runs/a")


@pytest.mark.parametrize(("status", "kind"), [(503, Outage), (403, UserError)])
def test_so_it_is_for_tensorstore(status, kind, tmp_path):
    read = """
import tensorstore
from mrsearch_jax.runtime.paths import bucket_errors

spec = {"driver": "gcs", "bucket": "runs", "gcs_request_retries": {"max_retries": 1, "initial_delay": "1ms"}}
with bucket_errors("gs://runs/a"):
    tensorstore.KvStore.open(spec).result().read("a").result()
"""
    with running_bucket() as bucket:
        bucket.before_request = lambda method, path: status if "/storage/" in path else None
        environment = bucket.environment(tmp_path)
        ended = subprocess.run([sys.executable, "-c", read], env=environment, capture_output=True, timeout=120)
    assert f"\nmrsearch_jax.errors.{kind.__name__}: " in ended.stderr.decode()
