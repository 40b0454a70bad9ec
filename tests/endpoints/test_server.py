"""The agent's server and the `openai` client. tests/endpoints/test_served.py puts a trained model behind it."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from mrsearch_jax import UserError
from mrsearch_jax.agents.trajectory import Episode, Trajectory
from mrsearch_jax.cli import main
from mrsearch_jax.data import Question
from mrsearch_jax.endpoints import server as module
from mrsearch_jax.endpoints.chat import HostedChat
from mrsearch_jax.engine.requests import Call, Generate
from mrsearch_jax.errors import Outage
from mrsearch_jax.runtime.threads import in_background
from mrsearch_jax.search.base import SearchError


def shout(questions):
    call = Call(tokens=2, request=Generate((1, 2, 3), 9))
    return [Trajectory(Question("", text, ()), [Episode([call], text.upper())]) for text in questions]


@contextlib.contextmanager
def serving(ask, batch_size=4):
    with module.AgentServer("agent", "127.0.0.1", 0) as server:
        done = in_background(server.answer_with, ask, batch_size, HostedChat())
        try:
            yield server, openai.OpenAI(base_url=server.url, api_key="none", max_retries=0, timeout=30)
        finally:
            server.stop()
            done.result(30)


def say(client, content, **parameters):
    return client.chat.completions.create(model="any", messages=[{"role": "user", "content": content}], **parameters)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def asked_while_busy(ask, questions):
    """The first holds the model until the others wait. Returns the batches, and the future reply to each question."""
    batches = []

    def recorded(batch):
        batches.append(batch)
        wait_until(lambda: len(batches) > 1 or server.waiting.qsize() == len(questions) - 1)
        return ask(batch)

    with serving(recorded) as (server, client), ThreadPoolExecutor(len(questions)) as pool:
        first = pool.submit(say, client, questions[0])
        wait_until(lambda: batches)
        return batches, [first, *(pool.submit(say, client, text) for text in questions[1:])]


def test_replies_pass_the_clients_own_validation_whole_or_streamed():
    with serving(shout) as (server, _):
        client = openai.OpenAI(base_url=server.url, api_key="none", _strict_response_validation=True)
        assert [model.id for model in client.models.list()] == ["agent"]
        reply = say(client, [{"type": "text", "text": "café"}])
        chunks = list(say(client, "café", stream=True, stream_options={"include_usage": True}))
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("CAFÉ", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 2, 5)
    assert Trajectory.from_json(reply.trajectory) == shout(["café"])[0]
    assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == "CAFÉ"
    assert chunks[-1].usage == reply.usage and chunks[-2].trajectory == reply.trajectory


def test_questions_that_arrive_together_share_a_batch():
    batches, replies = asked_while_busy(shout, "abcdefg")
    assert list(map(len, batches)) == [1, 4, 2]
    assert [reply.result().choices[0].message.content for reply in replies] == list("ABCDEFG")


@pytest.mark.parametrize(
    ("failure", "statuses"), [(UserError, [200, 200, 500]), (Outage, [200, 503, 503]), (SearchError, [200, 503, 503])]
)
def test_a_question_that_breaks_a_tool_fails_alone_and_an_outage_fails_all(failure, statuses, capsys):
    def ask(questions):
        if "c" in questions:
            raise failure("/secret/path")
        return shout(questions)

    errors = [reply.exception() for reply in asked_while_busy(ask, "abc")[1]]
    assert [error.status_code if error else 200 for error in errors] == statuses
    assert "/secret/path" not in str(errors) and "/secret/path" in capsys.readouterr().err


def test_a_full_queue_answers_429(monkeypatch):
    monkeypatch.setattr(module, "MAX_WAITING", 1)
    entered, released = threading.Event(), threading.Event()

    def ask(questions):
        entered.set()
        released.wait(30)
        return shout(questions)

    with serving(ask) as (server, client), ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(say, client, "a")]
        entered.wait(30)
        replies.append(pool.submit(say, client, "b"))
        wait_until(server.waiting.full)
        with pytest.raises(openai.RateLimitError):
            say(client, "c")
        released.set()
        assert [reply.result().choices[0].message.content for reply in replies] == ["A", "B"]


def test_a_bad_request_is_named_and_the_server_goes_on():
    with serving(shout) as (_, client):
        for content, parameters, named in [
            (" ", {}, "hold the question"),
            ({"a": 1}, {}, "must be text"),
            ([{"type": "image_url"}], {}, "must be text"),
            ("a", {"n": 2}, "must be 1"),
            ("a", {"extra_body": {"messages": []}}, "must be a list"),
            ("a", {"extra_body": {"messages": [{"role": "assistant", "content": "a"}]}}, "must be the user"),
        ]:
            with pytest.raises(openai.BadRequestError, match=named):
                say(client, content, **parameters)
        with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
            client.embeddings.create(model="any", input="a")
        assert say(client, "a").choices[0].message.content == "A"


@pytest.mark.parametrize(
    ("flags", "named"),
    [([], "give --search=SPEC to serve an index, or --model"), (["--search=x", "--config.seed=1"], "unrecognized")],
)
def test_the_command_needs_an_index_or_a_model(flags, named, capsys):
    with pytest.raises(SystemExit):
        main(["serve", *flags])
    assert named in capsys.readouterr().err


@pytest.mark.parametrize(
    "parameters",
    [
        {"tool_choice": "required"},
        {"response_format": {"type": "json_object"}},
        {"stop": ["x"]},
        {"max_tokens": 0},
        {"messages": [{"role": "system", "content": "In French."}, {"role": "user", "content": "Who?"}]},
    ],
    ids=lambda parameters: next(iter(parameters)),
)
def test_what_the_agent_cannot_honour_is_refused(parameters):
    request = {"model": "any", "messages": [{"role": "user", "content": "Who?"}]} | parameters
    with serving(shout) as (_, client), pytest.raises(openai.BadRequestError, match=next(iter(parameters))):
        client.chat.completions.create(**request)


def test_max_tokens_cuts_the_answer():
    with serving(shout) as (_, client):
        choices = [say(client, "one two three", max_tokens=limit).choices[0] for limit in (2, 3)]
    assert [(c.message.content, c.finish_reason) for c in choices] == [("ONE TWO", "length"), ("ONE TWO THREE", "stop")]
