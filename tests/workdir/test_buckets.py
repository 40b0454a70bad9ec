"""Files and the lease in a bucket. test_hosts.py has whole runs there.

The storage clients read their addresses when they are imported, so each check runs as `python test_buckets.py NAME`.
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from mrsearch_jax.config import load_config
from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.experiments import compare, run_all
from mrsearch_jax.report import write_report
from mrsearch_jax.runtime import paths
from mrsearch_jax.workdir import lease


def check_files():
    from mrsearch_jax.evaluate.scoring import evaluate
    from mrsearch_jax.workdir.folder import Workdir

    folder = paths.as_path("gs://runs/a model/")
    paths.write_atomically(folder / "config.json", "één")
    paths.write_atomically(folder / "deeper/other.bin", b"\xff")
    copy = paths.local_copy(folder)
    assert {file.name: file.read_text() for file in copy.iterdir()} == {"config.json": "één"}
    assert paths.local_copy("gs://runs/a model") == copy
    paths.write_atomically(folder / "config.json", "changed")
    assert (paths.local_copy(folder) / "config.json").read_text() == "changed"
    with pytest.raises(UserError, match="no files in gs://runs/nothing"):
        paths.local_copy("gs://runs/nothing")
    private = "gs://private/run"
    assert str(paths.as_path(private)) == private
    for use in (
        paths.reachable,
        paths.local_copy,
        Workdir,
        Workdir.find_checkpoint,
        write_report,
        lambda out: write_report(Path(__file__).parents[1] / "stored/format-1/run", out),
        lambda out: evaluate(load_config("demo"), "tiny", out),
        lambda first: compare(first, first),
        lambda place: run_all([], place),
    ):
        with pytest.raises(UserError, match="cannot use gs://private/run"):
            use(private)
    with pytest.raises(UserError, match="cannot use gs://absent/out"):
        paths.write_atomically("gs://absent/out/results.json", "")
    with pytest.raises(UserError, match="cannot use gs://absent/run"), lease.holding(paths.as_path("gs://absent/run")):
        pass


def check_lease():
    lease.LEASE_SECONDS = 4
    folder = paths.as_path("gs://runs/run")

    def leave_behind(renewed):
        paths.write_atomically(folder / ".lease", json.dumps({"holder": "another", "renewed": renewed}))

    with lease.holding(folder) as check:
        with pytest.raises(UserError, match="another process is training in gs://runs/run"), lease.holding(folder):
            pass
        check()
    assert not (folder / ".lease").exists()

    leave_behind(time.time() + 1e6)  # by a preempted host whose clock was wrong
    with lease.holding(folder) as check:
        leave_behind(0)
        with pytest.raises(UserError, match="lost its lease on gs://runs/run to another"):
            check()
    assert "another" in (folder / ".lease").read_text()

    with ExitStack() as stack, ThreadPoolExecutor(6) as pool:

        def wins(_):
            with suppress(UserError):
                return stack.enter_context(lease.holding(folder))

        assert len(list(filter(None, pool.map(wins, range(6))))) == 1


@pytest.mark.parametrize("check", ["check_files", "check_lease"])
@pytest.mark.slow
def test_in_a_bucket(check, tmp_path):
    from bucket import running_bucket

    with running_bucket() as bucket:
        subprocess.run([sys.executable, __file__, check], env=bucket.environment(tmp_path), check=True, timeout=300)


@pytest.mark.slow
def test_a_missing_login_is_named_and_that_login_is_enough(tmp_path):
    from bucket import running_bucket

    (tmp_path / "nq").mkdir()
    (tmp_path / "nq/test.jsonl").write_text('{"question": "who?", "golden_answers": ["me"]}\n')
    command = [sys.executable, "-m", "mrsearch_jax", "data", "prepare", "nq", f"--from={tmp_path}", "--out=gs://runs/d"]
    with running_bucket() as bucket:
        bucket.token = "of-the-user"
        closed_proxy = dict.fromkeys(("https_proxy", "HTTPS_PROXY"), "http://127.0.0.1:9")  # so no login is renewed
        environment = bucket.environment(tmp_path) | closed_proxy
        refused = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert refused.returncode == 1 and "`gcloud auth application-default login`" in refused.stderr
        assert "Traceback" not in refused.stderr

        # The file that this login writes. It gets a token too, so that the client has none to fetch.
        login = dict.fromkeys(("client_id", "client_secret", "refresh_token"), "unused")
        login |= {"type": "authorized_user", "token": bucket.token, "expiry": "2999-01-01T00:00:00Z"}
        (tmp_path / "application_default_credentials.json").write_text(json.dumps(login))
        subprocess.run(command, env=environment | {"GOOGLE_CLOUD_PROJECT": "mine"}, check=True, timeout=300)
        assert any(name.startswith("d/mrsearch_nq/") for name in bucket.objects)


@pytest.mark.parametrize("path", ["s3://runs/a", "gs://", "gs:///a", "gs://runs/a[1]", "gs://runs/*", "gs://runs/a#1"])
def test_other_places_are_refused(path):
    with pytest.raises(UserError, match="must be a local path, or gs://BUCKET/FOLDER"):
        paths.as_path(path)


def test_a_lost_host_is_not_blamed_on_the_bucket():
    """A launcher restarts a job after these, and gives up after a `UserError`."""
    from jax.errors import JaxRuntimeError

    for kind, reported in ((JaxRuntimeError, JaxRuntimeError), (Outage, Outage), (ValueError, UserError)):
        with pytest.raises(reported), paths.bucket_errors("gs://runs/a"):
            raise kind("connection closed")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
