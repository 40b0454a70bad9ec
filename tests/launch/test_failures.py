"""Slices that are unhealthy, requests that fail, and jobs that hang."""

import pytest

QUEUED, GROUP = "tpus queued-resources", "instance-groups managed"
SUPERVISE = ["supervise", "pod", "--tpu=v5p-8", "--poll=0.05"]
ROUTES = {"queued": QUEUED, "mig": GROUP}
NO_ROOM = "There is no more capacity in the zone"
NO_QUOTA = "Quota 'TPUS' exceeded."


def failed(*errors):
    return {"state": "FAILED", "status": "", "errors": errors}


@pytest.mark.parametrize("health", ["UNHEALTHY_MAINTENANCE", "TIMEOUT"])
def test_a_slice_that_stays_unhealthy_is_replaced(cloud, health):
    cloud.change("script.all", slices=[{"health": health, "status": "DOWN"}, {"health": "HEALTHY"}])
    result = cloud.tpu(*SUPERVISE, "--recover=0", "--delete", "--", "true")
    assert f"pod is unhealthy ({health})" in result.stderr and "the job has finished" in result.stderr
    assert len(cloud.calls(f"{QUEUED} create")) == 2 and cloud.resources() == []


def test_maintenance_is_waited_out_for_longer_than_a_lost_connection(cloud):
    cloud.change("script.all", slices=[{"health": "UNHEALTHY_MAINTENANCE", "status": "DOWN"}])
    process = cloud.begin("tpu.sh", *SUPERVISE, "--poll=0", "--", "true")
    cloud.until(lambda: len(cloud.calls("tpus tpu-vm ssh")) > 15 or process.poll() is not None)
    assert "pod: unhealthy (UNHEALTHY_MAINTENANCE)" in cloud.tpu("status", "pod", code=1).stdout
    cloud.change(f"{QUEUED}.pod", health="", status="RUNNING")
    assert "the job has finished" in cloud.finish(process).stderr and len(cloud.calls(f"{QUEUED} create")) == 1


def test_a_job_that_still_runs_keeps_its_unhealthy_slice(cloud):
    process = cloud.begin("tpu.sh", *SUPERVISE, "--recover=0", "--", "sleep", "1000")
    assert any("has started" in line for line in process.stderr)
    cloud.change(f"{QUEUED}.pod", health="TIMEOUT")
    assert any("unhealthy (TIMEOUT)" in line for line in process.stderr)
    assert "may refuse connections" in cloud.tpu("stop", "pod").stderr
    cloud.finish(process, code=130)
    assert cloud.calls(f"{QUEUED} delete") == []


@pytest.mark.parametrize(
    ("route", "code", "message"),
    [
        ("queued", 3, "The runtime version\nis unknown: $(true) *"),
        ("queued", 8, NO_QUOTA),
        ("mig", "QUOTA_EXCEEDED", NO_QUOTA),
        ("mig", "RESOURCE_NOT_FOUND", "The image was not found"),
    ],
)
def test_a_hopeless_request_is_explained_and_made_once(cloud, route, code, message):
    cloud.change("script.all", slices=[failed(("ZONE_RESOURCE_POOL_EXHAUSTED", NO_ROOM), (code, message))] * 3)
    result = cloud.tpu(*SUPERVISE, f"--route={route}", "--wait=5", "--", "true", code=1)
    assert message.replace("\n", " ") in result.stderr and NO_ROOM not in result.stderr
    assert len(cloud.calls(f"{ROUTES[route]} create")) == 1 and cloud.resources() == []


def test_an_earlier_request_and_a_full_zone_are_not_hopeless(cloud):
    cloud.change("script.all", slices=[failed((7, "No permission")), failed((8, NO_ROOM))])
    assert "No permission" in cloud.tpu("create", "pod", "--tpu=v5p-8", code=1).stderr
    assert NO_ROOM in cloud.tpu(*SUPERVISE, "--", "true").stderr and len(cloud.calls(f"{QUEUED} create")) == 3


def test_a_quota_that_sufficed_before_is_tried_again(cloud):
    cloud.change("script.all", slices=[{"health": "TIMEOUT", "status": "DOWN"}, failed((8, NO_QUOTA))])
    assert NO_QUOTA in cloud.tpu(*SUPERVISE, "--recover=0", "--", "true").stderr


def test_a_group_waits_for_room_and_forgets_old_errors(cloud):
    cloud.change("script.all", slices=[failed(("ZONE_RESOURCE_POOL_EXHAUSTED", NO_ROOM))])
    error = cloud.tpu("create", "pod", "--tpu=v5p-8", "--route=mig", "--wait=0", code=1).stderr
    assert NO_ROOM in error and "the request stands" in error
    cloud.change(f"{GROUP}.pod", status="STAGING", errors=[("QUOTA_EXCEEDED", NO_QUOTA)])
    assert cloud.tpu("status", "pod", "--route=mig").stdout == "pod: pending (0 of 1 hosts are running)\n"


def test_a_group_of_several_hosts_shows_the_error_of_its_bulk_request(cloud):
    cloud.change("script.all", slices=[failed() | {"bulk_code": "QUOTA_EXCEEDED", "bulk_message": NO_QUOTA}])
    error = cloud.tpu("create", "pod", "--tpu=v5p-16", "--route=mig", "--wait=0", code=1).stderr
    assert "pod is broken" in error and NO_QUOTA in error


def test_an_old_gcloud_is_refused_before_anything_is_made(cloud):
    cloud.change("script.all", version=["561.0.0"] * 2)
    error = cloud.tpu("create", "pod", "--tpu=v5p-16", "--route=mig", code=1).stderr
    assert "needs gcloud 562" in error and "this is 561" in error and cloud.resources() == []
    cloud.tpu("create", "pod", "--tpu=v5p-8", "--route=mig")  # one host needs no new flag


def test_a_job_that_hangs_is_restarted_though_its_runtime_goes_on_logging(cloud):
    hang = "echo step 1; while sleep 0.1; do echo 'W0102 03:04:05.678 rendezvous.cc:1] still waiting'; done"
    cloud.provide("mrsearch", f"echo run >>~/runs; [[ -e ~/hung ]] && exit; touch ~/hung; {hang}")
    result = cloud.tpu(*SUPERVISE, "--stall=1", "--", "mrsearch")
    assert "no progress for 1 seconds" in result.stderr and "host 0: W0102" in result.stderr
    assert (cloud.home(0) / "runs").read_text() == "run\n" * 2


def test_output_from_one_host_is_progress(cloud):
    job = "end=$((SECONDS + 4)); while ((SECONDS < end)); do [[ $HOME == *-1 ]] || echo step; sleep 0.02; done"
    result = cloud.tpu(*SUPERVISE, "--tpu=v5p-16", "--poll=0.3", "--stall=1", "--", "bash", "-c", job)
    assert "no progress" not in result.stderr


def test_an_expired_login_is_waited_out_however_long_it_takes(cloud):
    expired = (
        "ERROR: (gcloud.compute.tpus.queued-resources.list) There was a problem refreshing your current auth tokens"
    )
    cloud.change("script.all", **{f"{QUEUED} list": [None, *[expired] * 20]})
    result = cloud.tpu(*SUPERVISE, "--poll=0", "--delete", "--", "true")
    assert result.stderr.count("gcloud auth login") == 1 and "the job has finished" in result.stderr
