"""Tools that raise, with a script or a loopback endpoint in the model's place."""

import asyncio
import json
import random
import re
from collections import Counter

import pytest
from endpoint import endpoint, solver
from whole_runs import json_lines

from mrsearch_jax import Tool, UserError, attempt, declare, load_config, load_policy
from mrsearch_jax.agents import tool_failures
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.agents.teachers import demonstrate
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.loading import make_config
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.evaluate.scoring import evaluate
from mrsearch_jax.experiments import compare, questions_frame
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.runtime.user_code import CodeFailed
from mrsearch_jax.search.base import SearchError
from mrsearch_jax.tasks import make_task, relations
from mrsearch_jax.workdir.diagnostics import training_scores
from mrsearch_jax.workdir.futility import check_futility, futile_streak

CHAT = Chat(tiny_card([]).tokenizer)
QUESTION = Question("q", "Which ore?", ("coal",))
GOOD, BAD, ANSWER = "<fetch>good</fetch>", "<fetch>bad</fetch>", "<answer>coal</answer>"


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(tool_failures, "_FIRST_WAIT", 0)


def fetch(url: str) -> str:
    if url == "bad":
        raise ConnectionError("refused: https://host/?q=" + "hunter2-" + "0123456789")
    return "a page"


def spec_of(tools, purpose="training", **fields):
    task = make_task(make_config({"episodes": 1, "agent": {"tools": tools, "max_turns": 50}} | fields))
    with task.opened(None):
        return task.rollout_spec(CHAT, purpose)


def play(spec, *turns):
    turns = iter([*turns, ANSWER])
    return scripted(spec, QUESTION, lambda _, request: Call.of(request, CHAT.encode(next(turns))))


def test_the_model_sees_only_the_type_and_the_log_one_traceback_without_secrets(capsys, monkeypatch):
    monkeypatch.setenv("HOST_API_KEY", "hunter2-0123456789")
    trajectory = play(spec_of([fetch]), BAD, GOOD, BAD, GOOD, GOOD)
    calls = list(trajectory.turns())
    assert [call.observation for call in calls[:2]] == ["Error: ConnectionError", "a page"]
    line = json.dumps(trajectory.to_json())
    assert "refused" not in CHAT.decode(calls[-1].context) + line
    log = capsys.readouterr().err
    assert log.count("Traceback") == 1 and "in fetch" in log and "?q=<hidden>" in log and "hunter2-0" not in log
    again = Trajectory.from_json(json.loads(line))
    assert [reply.error for call in again.turns() for reply in call.replies] == ["ConnectionError", ""] * 2 + [""]
    assert training_scores([[again]], 1, ["fetch"])["failed_share/fetch"] == 2 / 5


def test_a_call_is_repeated_only_as_often_as_its_tool_declares():
    def failing_twice(**needs):
        tries = []

        @declare(**needs)
        def fetch(url: str) -> str:
            tries.append(url)
            return "a page" if len(tries) > 2 else 1 / 0

        return next(play(spec_of([fetch]), GOOD).turns()).observation, len(tries)

    error = "Error: ZeroDivisionError"
    assert [failing_twice(), failing_twice(retries=1), failing_twice(retries=5)] == [
        (error, 1),
        (error, 2),
        ("a page", 3),
    ]


@pytest.mark.parametrize(("retries", "failed"), [(0, [True] * 3), (1, [False, True, False])])
def test_a_batch_fails_whole_unless_its_arguments_may_be_tried_singly(retries, failed):
    tool = Tool("fetch", "", declare(retries=retries)(lambda urls: [fetch(url) for url in urls]))
    runner = spec_of([tool]).tools["fetch"]
    replies = runner.failures.catching(lambda urls: runner.part.run(tool.function, urls), ["good", "bad", "good"])
    assert [isinstance(reply, CodeFailed) for reply in replies] == failed


def test_a_call_that_hangs_fails_and_the_log_shows_where(capsys):
    async def fetch(url: str):
        await asyncio.sleep(99)

    assert next(play(spec_of([fetch], code_timeout=0.2), GOOD).turns()).observation == "Error: TimeoutError"
    assert re.search(r"passed the time limit.*in fetch\s+await asyncio.sleep", capsys.readouterr().err, re.S)


def test_a_retriever_of_the_users_may_fail_but_an_outage_of_ours_or_a_user_error_ends_the_run():
    @declare(retries=1)
    class Web:
        tries = 0

        def search(self, queries, top_k):
            Web.tries += 1
            raise OSError

    trajectory = play(spec_of("search", search=Web), "<search>ore</search>")
    assert next(trajectory.turns()).observation == "Error: OSError" and Web.tries == 2
    assert training_scores([[trajectory]], 1, [])["no_hits_share"] == 0

    def fetch(url: str):
        raise SearchError("the cluster is down") if url == "bad" else UserError("the quota is spent")

    for turn, message in ((BAD, "^the cluster is down$"), (GOOD, "^the quota is spent$")):
        with pytest.raises(UserError, match=message):
            play(spec_of([fetch]), turn)


def test_a_tool_that_has_never_worked_stops_the_run_and_one_that_has_outlasts_an_outage():
    with pytest.raises(UserError, match=r"(?s)fetch has failed 20 times in a row.*Traceback.*ConnectionError"):
        play(spec_of([fetch]), *[BAD] * 20)
    assert play(spec_of([fetch]), GOOD, *[BAD] * 30).tool_runs == {"fetch": (31, 30)}
    with pytest.raises(UserError, match="20 times in a row"):
        play(spec_of([fetch], "warm start"), GOOD, *[BAD] * 20)


def test_a_failure_counts_before_the_first_call_too_and_is_no_reply_for_a_reward():
    def agent(play):
        yield from attempt(play, play.opening() + (yield from play.use("fetch", "bad")))

    def reward(play):
        return len((yield from play.use("fetch", "bad")))

    assert play(spec_of([fetch], **{"agent.name": agent})).has_failed_tool
    with pytest.raises(UserError, match="fetch raised an exception"):
        play(spec_of([fetch], reward=reward))


def test_a_demonstration_in_which_a_tool_fails_is_passed_over():
    def lessons(first):
        teacher = Part(lambda play, *_: ANSWER if any(play.trajectory.turns()) else first, "")
        return demonstrate(spec_of([fetch], "warm start"), teacher, QUESTION, random.Random(0))

    assert (len(lessons(GOOD)), len(lessons(BAD))) == (2, 0)


def test_a_high_share_stops_a_run_even_if_some_steps_avoid_the_tool(capsys):
    shares = [0.9, 0.05, 0.6, None, 1.0, None, 0.7]
    rows = [{"step": n} | ({} if x is None else {"failed_share/fetch": x}) for n, x in enumerate(shares, 1)]
    for count in range(1, len(rows)):
        check_futility(rows[:count], 3)
    assert capsys.readouterr().err.count("most calls of the tool fetch") == 2
    assert futile_streak(rows) == 5  # so the checkpoint to rewind to is from before step 3
    with pytest.raises(UserError, match="most calls of the tool fetch have failed in the last 3 steps that used it"):
        check_futility(rows, 3)
    check_futility(rows, 0)


class Facts:
    """The demo's passages, from a service that is down for the people in `unlucky`."""

    def __init__(self, unlucky):
        self.unlucky = unlucky
        self.facts = {passage.id: passage.text for passage in relations.generate()[0]}

    def search(self, query: str) -> str:
        if query.split()[0] in self.unlucky:
            raise TimeoutError
        return self.facts["-".join(query.split())]


def test_an_evaluation_leaves_out_the_questions_on_which_a_tool_failed_and_refuses_most(tmp_path):
    def config(unlucky):
        return load_config("demo", {"agent": {"tools": [Facts(unlucky).search], "max_turns": 4}, "episodes": 1})

    with endpoint(solver) as server:
        with pytest.raises(UserError, match=r"the tool search failed on \d+ of 12 questions of world"):
            evaluate(config(relations.PEOPLE[:90]), server.model, tmp_path / "down", limit=12)
        assert not list((tmp_path / "down").rglob("*.json*"))  # so that the same command plays them again
        flaky = evaluate(config(relations.PEOPLE[:12]), server.model, tmp_path / "flaky", limit=20)["datasets"]["world"]
        whole = evaluate(config(()), server.model, tmp_path / "whole", limit=20)["datasets"]["world"]
        with load_policy(server.model, config=config(relations.PEOPLE)) as policy, pytest.raises(CodeFailed):
            policy.ask(relations.generate()[2][0])

    lines = json_lines(tmp_path / "flaky/trajectories.jsonl")
    failed = sum("Error: TimeoutError" in json.dumps(line) for line in lines)
    assert 0 < failed == flaky["left_out"] == 20 - flaky["count"] == Counter(line["em"] for line in lines)[0]
    assert flaky["em"] == whole["em"] == 1 and "left_out" not in whole
    paired = compare(tmp_path / "whole", tmp_path / "flaky")["mean"]
    assert (paired["count"], paired["difference"]) == (20 - failed, 0)
    assert questions_frame(tmp_path / "flaky")["em"].mean() == 1
