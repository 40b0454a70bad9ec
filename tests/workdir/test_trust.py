"""Somebody else's run is data: its config picks no code, secret or address."""

import json
import shutil

import pytest
from endpoint import endpoint, judging

from mrsearch_jax import UserError, load_policy
from mrsearch_jax.cli import main

LIGHT = ["--config.data.eval=world:test", "--limit=4"]


@pytest.fixture
def given(small_runs, tmp_path):
    """Makes a copy of a run whose stored config has been changed."""

    def make(**sections):
        run = json.loads(
            (folder := shutil.copytree(small_runs / "warm", tmp_path / "given")).joinpath("run.json").read_text()
        )
        for name, value in ({"reward": "em"} | sections).items():
            run["config"][name] = run["config"][name] | value if isinstance(value, dict) else value
        (folder / "run.json").write_text(json.dumps(run))
        return folder

    return make


def test_no_secret_goes_to_its_address_unless_it_is_trusted(given, monkeypatch, capsys):
    monkeypatch.setenv("MY_SECRET", "hush")
    with endpoint(judging(lambda _: True)) as server:
        run = given(
            reward="judge", eval_reward=True, judge={"model": server.model}, hosted={"judge_key_variable": "MY_SECRET"}
        )
        assert main(["eval", f"--model={run}", *LIGHT]) == 1
        said = capsys.readouterr().err
        assert "hosted.judge_key_variable = 'MY_SECRET'" in said and server.model in said and not server.requests
        assert main(["eval", f"--model={run}", "--trust", *LIGHT]) == 0
    assert {request["key"] for request in server.requests} == {"Bearer hush"}


@pytest.mark.parametrize(
    "command",
    [
        "ask --model=RUN Who?",
        "eval --model=RUN",
        "train --workdir=RUN",
        "compare RUN RUN",
        "serve --model=RUN --port=0",
    ],
)
def test_no_command_runs_its_code(given, tmp_path, command, capsys):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    run = given(agent={"tools": f"search,{tmp_path}/theirs.py:tool"})
    assert main(command.replace("RUN", str(run)).split()) == 1
    assert "theirs.py:tool" in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_a_field_that_the_user_sets_needs_no_trust(given, small_runs):
    run = given(search="http://127.0.0.1:9/retrieve")
    with pytest.raises(UserError, match=r"search = 'http://127\.0\.0\.1:9/retrieve'"):
        load_policy(run)
    load_policy(run, {"search": ""}).close()


def test_a_users_own_run_needs_no_flag_and_is_anothers_to_another(small_runs, monkeypatch):
    load_policy(small_runs / "warm").close()
    monkeypatch.setenv("MRSEARCH_SIGNING_KEY", "of somebody else")
    with pytest.raises(UserError, match=r"reward = .*small_run\.py:reward"):
        load_policy(small_runs / "warm")


def test_the_key_is_made_once_and_is_private(tmp_path, monkeypatch):
    from mrsearch_jax.runtime.signing import is_signed, sign

    monkeypatch.delenv("MRSEARCH_SIGNING_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert is_signed({"a": 1}, sign({"a": 1})) and not is_signed({"a": 2}, sign({"a": 1}))
    assert (tmp_path / "mrsearch/signing-key").stat().st_mode & 0o077 == 0


def test_an_option_that_could_not_be_stored_is_never_replaced_by_its_digest(given):
    run = given(options={"table": "ndarray 0123456789abcdef"})
    stored = json.loads((run / "run.json").read_text())
    del stored["config"]["file"]  # as in format 4
    (run / "run.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r"options\.table was an object"):
        load_policy(run)
    load_policy(run, {"options.table": [1, 2]}).close()
