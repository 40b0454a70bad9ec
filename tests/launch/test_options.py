"""What the launch scripts do without a cloud: help, dry runs and refusals."""

import ast
import math
import re
import shlex
from pathlib import Path

import pytest

from mrsearch_jax.cloud.search_machine import SearchMachineOptions
from mrsearch_jax.cloud.slices import SliceOptions

LAUNCH = Path(__file__).parents[2] / "launch"


def dry_run(cloud, script, *words, **env):
    """The printed calls, each of which the stand-in accepts."""
    result = cloud.run(script, "--dry-run", *words, **env)
    assert (cloud.folder / "calls").read_text() == "" and "s3cret" not in result.stdout + result.stderr
    calls = [shlex.split(line) for line in result.stdout.splitlines() if not line.startswith("#")]
    assert calls and all(call[0] == "gcloud" for call in calls)
    return [(command, flags) for command, _, flags in (cloud.parse(call[1:]) for call in calls)]


@pytest.mark.parametrize("route", ["queued", "mig"])
def test_every_command_has_a_dry_run(cloud, route):
    flags = ["pod", "--tpu=v5p-16", f"--route={route}", "--spot", "--subnet=sub", "--internal-ip"]
    for action in ("create", "install", "status", "logs", "stop", "delete"):
        dry_run(cloud, "tpu.sh", action, *flags)
    job = ["mrsearch", "ask", "it's $HOME"]
    for action in ("start", "supervise"):
        calls = dry_run(cloud, "tpu.sh", action, *flags, "--", *job, HF_TOKEN="s3cret")
        assert [shlex.split(call.get("command", ""))[-3:] for _, call in calls].count(job) == 2


def test_the_search_scripts_have_dry_runs(cloud, tmp_path):
    for action in ("create", "status", "logs", "stop", "delete"):
        dry_run(cloud, "search_machine.sh", action, "wiki", "--subnet=sub", HF_TOKEN="s3cret")
    out = cloud.run("search_server.sh", "--dry-run", "-Ea=b c", MRSEARCH_SERVER_CACHE=str(tmp_path / "cache")).stdout
    assert out.startswith("micromamba create") and shlex.split(out.splitlines()[-1])[-1] == "-Ea=b c"
    assert not (tmp_path / "cache").exists()


def test_a_group_s_hosts_and_topology_hold_the_chips_named(cloud):
    for tpu in [f"v5p-{2**n}" for n in range(4, 10)] + [f"v6e-{2**n}" for n in range(4, 9)]:
        calls = dict(dry_run(cloud, "tpu.sh", "create", "pod", "--route=mig", f"--tpu={tpu}"))
        topology = calls["resource-policies create workload-policy"]["accelerator-topology"]
        chips = int(tpu[4:]) // (2 if tpu.startswith("v5p") else 1)
        assert math.prod(map(int, topology.split("x"))) == chips
        assert int(calls["instance-groups managed create"]["size"]) * 4 == chips
    [(_, request), *_] = dry_run(cloud, "tpu.sh", "create", "pod", "--tpu=v5e-16", "--create-flag=--reserved")
    assert request["accelerator-type"] == "v5litepod-16" and "reserved" in request


def test_mistakes_are_refused_before_any_call(cloud):
    for line, cause in {
        "tpu.sh launch pod": "the command must be one of",
        "tpu.sh status": "NAME must be",
        "tpu.sh status My_Pod": "NAME must be",
        "tpu.sh status pod --zone=us-east5": "--zone must be",
        "tpu.sh status pod --zone us-east5-a": "--option=VALUE",
        "tpu.sh create pod": "--tpu must be",
        "tpu.sh create pod --tpu=v4-64 --route=mig": "try --route=queued",
        "tpu.sh start pod": "needs a job after --",
        "tpu.sh start pod mrsearch": "unexpected argument",
        "tpu.sh start pod --env=KEY=s3cret -- true": "without its value",
        "tpu.sh start pod --env=UNSET -- true": "exported variable",
        "tpu.sh stop pod -- true": "only start and supervise",
        "tpu.sh stop pod --wait=1h": "--wait must be",
        "tpu.sh supervise pod --stall=1h": "--stall must be",
        "tpu.sh supervise pod --recover=-1": "--recover must be",
        "search_machine.sh create wiki --retriever=dense": "e5 or bm25",
        "search_machine.sh create wiki --port=70000": "--port must be",
        "search_machine.sh create wiki --corpus=/elsewhere": "--corpus must be",
    }.items():
        [message] = cloud.run(*line.split(), code=1).stderr.splitlines()
        assert cause in message and "s3cret" not in message
    assert (cloud.folder / "calls").read_text() == ""


@pytest.mark.parametrize("script", ["tpu.sh", "search_machine.sh", "search_server.sh"])
def test_help_names_every_option(cloud, script):
    options = set(re.findall(r"^ +(--[a-z-]+)(?:=\*)?\)", (LAUNCH / script).read_text(), re.MULTILINE))
    kind = {"tpu.sh": SliceOptions, "search_machine.sh": SearchMachineOptions}.get(script)
    options |= {"--" + name.replace("_", "-") for name in [*vars(kind())][3:]} if kind else set()
    assert options | {"--dry-run"} <= set(re.findall("--[a-z-]+", cloud.run(script, "--help").stdout))


def test_what_runs_on_a_mac_has_no_syntax_newer_than_its_python():
    for file in (LAUNCH.parent / "mrsearch_jax/cloud").glob("*.py"):
        ast.parse(file.read_text(), feature_version=(3, 9))
