"""launch/tpu.sh against the stand-in for gcloud, whose hosts really run what they are sent."""

import os
import random
import shutil

import pytest

QUEUED, GROUP = "tpus queued-resources", "instance-groups managed"
SUPERVISE = ["supervise", "pod", "--tpu=v5p-8"]
# Like the trainer, it takes a while to save after SIGTERM.
TRAINER = """
trap 'echo signal >>~/signals; saving=1' TERM
touch ~/training
until [[ $saving && -e ~/may-save ]]; do sleep 0.1; done
echo saved; exit 130"""


def ready(cloud, tpu="v5p-16", *flags):
    cloud.tpu("create", "pod", f"--tpu={tpu}", *flags)
    cloud.tpu("install", "pod", *flags)


def ended(cloud, hosts=2):
    cloud.until(lambda: all((cloud.home(host) / ".mrsearch/code").exists() for host in range(hosts)))


def test_a_job_gets_its_arguments_and_secrets_on_every_host(cloud):
    cloud.provide("mrsearch", r"""printf '%s\0' "$PWD" "$@" >~/arguments; env -0 >~/env; echo trained""")
    cloud.change("script.all", states=["WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"])
    ready(cloud, "v5p-16", "--spot")
    [request] = cloud.calls(f"{QUEUED} create")
    assert {"accelerator-type": "v5p-16", "runtime-version": "v2-alpha-tpuv5", "spot": ""}.items() <= request.items()

    rng = random.Random(0)
    words = [b"", b"a  b", b"it's", b"$(touch ~/oops)", b"`touch ~/oops`", b"~", b"*", b"line\n", b"--", b"--help"]
    words += [bytes(range(1, 256)), *(bytes(rng.choices(b"'\"\\$ \n&;!a\xc3\xa9", k=8)) for _ in range(50))]
    variables = {"HF_TOKEN": "s3cret'\n$x", "MRSEARCH_ES_PASSWORD": "s3cret end", "TFDS_DATA_DIR": "gs://b", "MINE": ""}
    start = cloud.tpu("start", "pod", "--env=MINE", "--", "mrsearch", *words, OTHER="1", LC_ALL="C.UTF-8", **variables)
    ended(cloud)

    for home in map(cloud.home, range(2)):
        assert (home / "arguments").read_bytes().split(b"\0")[:-1] == [os.fsencode(home / "mrsearch-jax"), *words]
        env = dict(pair.split("=", 1) for pair in (home / "env").read_text().split("\0")[:-1])
        assert variables.items() <= env.items() and not {"OTHER", "MRSEARCH_HOST"} & set(env)
        assert "-r requirements.txt -e .[tpu]" in (home / "uv.log").read_text()
    holders = [file.name for file in cloud.folder.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]
    assert holders == ["env", "env"] and "s3cret" not in start.stdout + start.stderr
    (cloud.home(1) / ".mrsearch/code").rename(cloud.home(1) / "code")  # as after a reboot in mid-job
    status = cloud.tpu("status", "pod").stdout
    (cloud.home(1) / "code").rename(cloud.home(1) / ".mrsearch/code")
    assert status == "pod: ready (READY)\nhost 0 (127.0.0.1): finished\nhost 1 (127.0.0.2): lost\n"
    assert "trained\n" in cloud.tpu("logs", "pod", "--host=1").stdout
    assert "must be under 2" in cloud.tpu("logs", "pod", "--host=2", code=1).stderr
    cloud.tpu("delete", "pod")
    assert cloud.resources() == []
    assert "nothing was deleted" in cloud.tpu("delete", "pod", code=1).stderr


def test_training_starts_only_once_the_check_has_passed(cloud):
    cloud.provide("mrsearch", r"""printf '%s|' "$@" >>~/calls; echo >>~/calls; [[ $* != *check* || ! -e ~/broken ]]""")
    cloud.provide("python", 'echo "$*" >>~/prepared')
    ready(cloud, "v5p-8")
    job = ["mrsearch", "train", "--config", "a b", "--workdir=gs://b/r", "--profile=p", "--config.mesh.model=2"]
    tuned = "--tuned=~/.cache/mrsearch/tuned-flags"
    check = f"check|--config=a b|--workdir=gs://b/r|--config.mesh.model=2|{tuned}|\n"
    train = "|".join([*job[1:], "\n"])

    def calls(*words):
        cloud.tpu("start", "pod", *words)
        ended(cloud, hosts=1)
        return (cloud.home(0) / "calls").rename(cloud.home(0) / "read").read_text()

    assert calls("--", *job) == check + train.replace("train|", f"train|{tuned}|")
    assert (cloud.home(0) / "prepared").read_text().splitlines() == [
        "-m mrsearch_jax.cloud.prepare --config=a b --config.mesh.model=2",
        "-m mrsearch_jax.cloud.barrier",
    ]
    (cloud.home(0) / "broken").touch()
    assert calls("--", "launch/table1.sh", "--scale=paper") == "table|table1|--scale=paper|--check|\n"
    assert "failed:1" in cloud.tpu("status", "pod").stdout
    assert calls("--no-check", "--", *job) == train


def test_stop_signals_a_script_s_trainer_once_and_waits_while_it_saves(cloud):
    cloud.provide("mrsearch", TRAINER)
    ready(cloud, "v5p-8")
    home = cloud.home(0)
    cloud.tpu("start", "pod", "--", "bash", "-c", "mrsearch; touch ~/next-run")
    cloud.until((home / "training").exists)
    assert "stop it first" in cloud.tpu("start", "pod", "--", "true", code=1).stderr
    assert "stop it first" in cloud.tpu("install", "pod", code=1).stderr
    assert "another job is running" in cloud.tpu(*SUPERVISE, "--", "true", code=1).stderr
    follower = cloud.begin("tpu.sh", "logs", "pod", "--follow")
    for _ in range(2):
        assert "may still be running" in cloud.tpu("stop", "pod", "--wait=0", code=1).stderr
    (home / "may-save").touch()
    assert "stopped" in cloud.tpu("stop", "pod").stdout
    assert (home / "signals").read_text() == "signal\n" and not (home / "next-run").exists()
    assert "saved\n" in cloud.finish(follower).stdout

    (home / "may-save").unlink()
    cloud.tpu("start", "pod", "--", "mrsearch")
    assert "stopped" in cloud.tpu("stop", "pod", "--force").stdout
    assert "exit code 137" in (home / ".mrsearch/job.log").read_text()


def test_install_replaces_code_keeps_results_and_reports_failure(cloud):
    for name, text in {".gitignore": "private\n", "private": "", "old name.py": ""}.items():
        (cloud.checkout / name).write_text(text)
    ready(cloud, "v5p-8")
    there = cloud.home(0) / "mrsearch-jax"
    assert (there / "old name.py").exists() and not (there / "private").exists()
    (there / "result").touch()
    shutil.rmtree(cloud.checkout / ".git")  # as in a downloaded archive
    for folder in ("mrsearch_jax", "configs"):
        (cloud.checkout / folder).mkdir(exist_ok=True)
        (cloud.checkout / folder / "new.py").touch()
    (cloud.home(0) / "no-packages").touch()
    assert "host 0: No solution found" in cloud.tpu("install", "pod", code=1).stderr
    assert (there / "result").exists() and (there / "configs/new.py").exists() and not (there / "old name.py").exists()
    assert "run install first" in cloud.tpu("start", "pod", "--", "true", code=1).stderr


def test_an_instance_group_tells_each_host_its_place(cloud):
    cloud.change("script.all", **{f"{GROUP} create": ["Quota exceeded"]})
    assert "Quota exceeded" in cloud.tpu("create", "pod", "--tpu=v5p-16", "--route=mig", code=1).stderr
    ready(cloud, "v5p-16", "--route=mig")
    job = "echo $MRSEARCH_COORDINATOR $MRSEARCH_HOSTS $MRSEARCH_HOST >~/place"
    cloud.tpu("start", "pod", "--route=mig", "--", "bash", "-c", job)
    ended(cloud)
    assert [(cloud.home(host) / "place").read_text() for host in (0, 1)] == [f"127.0.0.1:8482 2 {i}\n" for i in (0, 1)]
    cloud.tpu("delete", "pod", "--route=mig")
    assert cloud.resources() == []


@pytest.mark.parametrize("route", ["queued", "mig"])
def test_supervise_resumes_on_a_new_slice_with_the_same_code(cloud, route):
    cloud.provide("mrsearch", "echo $HF_TOKEN >~/ran; [[ $HOME == *host-2-0 ]] || sleep 1000")
    process = cloud.begin("tpu.sh", *SUPERVISE, f"--route={route}", "--delete", "--", "mrsearch", HF_TOKEN="token")
    cloud.until((cloud.home(0) / "ran").exists)
    cloud.provide("mrsearch", "exit 1")
    cloud.change(f"{QUEUED if route == 'queued' else GROUP}.pod", state="SUSPENDED", status="TERMINATED")
    assert "the job has finished" in cloud.finish(process).stderr
    assert (cloud.home(0, serial=2) / "ran").read_text() == "token\n" and cloud.resources() == []


def test_supervise_reports_an_error_and_stops_the_other_hosts(cloud):
    job = "echo run >>~/runs; [[ $HOME == *-0 ]] && exec sleep 1000; echo bad config; exit 1"
    result = cloud.tpu("supervise", "pod", "--tpu=v5p-16", "--", "bash", "-c", job, code=1)
    assert "host 1: bad config" in result.stderr and "billed" in result.stderr
    assert [(cloud.home(host) / "runs").read_text() for host in (0, 1)] == ["run\n"] * 2
    assert (cloud.home(0) / ".mrsearch/code").read_text() == "143\n"


def test_supervise_restarts_a_crash_but_not_for_ever(cloud):
    result = cloud.tpu(*SUPERVISE, "--", "bash", "-c", "echo run >>~/runs; kill -KILL $$", code=1)
    assert "giving up" in result.stderr and (cloud.home(0) / "runs").read_text() == "run\n" * 3


def test_supervise_bounds_its_requests_and_outlasts_a_failed_look(cloud):
    cloud.change("script.all", states=["FAILED"] * 9, **{f"{QUEUED} list": [None, "503"]})
    assert "giving up after 2 retries" in cloud.tpu(*SUPERVISE, "--retries=2", "--", "true", code=1).stderr
    assert len(cloud.calls(f"{QUEUED} create")) == 3


@pytest.mark.parametrize("wish", ["stop", "delete"])
def test_supervise_takes_over_a_job_and_does_not_undo_the_user_s_wish(cloud, wish):
    job = ["--", "bash", "-c", "echo run >>~/runs; exec sleep 1000"]
    ready(cloud, "v5p-8")
    cloud.tpu("start", "pod", *job)
    process = cloud.begin("tpu.sh", *SUPERVISE, *job)
    assert any("already running" in line for line in process.stderr)
    if wish == "stop":
        cloud.tpu("stop", "pod")
    else:  # a request that is being deleted passes through the state of a preempted one
        cloud.change(f"{QUEUED}.pod", state="SUSPENDED", initiator="USER")
    cloud.finish(process, code=130 if wish == "stop" else 1)
    assert len(cloud.calls(f"{QUEUED} create")) == 1 and (cloud.home(0) / "runs").read_text() == "run\n"


def test_supervise_deletes_nothing_because_it_cannot_connect(cloud):
    cloud.home(0).mkdir()
    (cloud.home(0) / "unreachable").touch()
    assert "left as they are" in cloud.tpu(*SUPERVISE, "--delete", "--poll=0", "--", "true", code=1).stderr
    assert cloud.resources() == [f"{QUEUED}.pod"]


def test_supervise_does_not_replace_a_request_that_was_withdrawn(cloud):
    cloud.change("script.all", states=["WAITING_FOR_RESOURCES", "DELETING"])
    assert "deleted by another command" in cloud.tpu(*SUPERVISE, "--", "true", code=1).stderr
