"""Serves an agent, searches and episodes included, as if it were a chat model."""

import json
import queue
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from typing import Any

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.data.fields import BadRecord
from mrsearch_jax.data.messages import message_text
from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.serving import Handler, Server, parse_json
from mrsearch_jax.runtime.threads import in_background
from mrsearch_jax.search.base import SearchError

MAX_BODY_BYTES = 1 << 20
MAX_WAITING = 512  # questions
_OUTAGES = (Outage, SearchError)
_ROUTES = "the endpoints are POST /v1/chat/completions and GET /v1/models"


class AgentServer(Server):
    def __init__(self, name: str, host: str, port: int) -> None:
        self.name, self.started = name, int(time.time())
        self.waiting: queue.Queue[tuple[str, futures.Future[Trajectory]] | None] = queue.Queue(MAX_WAITING)
        super().__init__(host, port, "/v1", _Handler)

    def answer_with(self, ask: Callable[[list[str]], list[Trajectory]], batch_size: int) -> None:
        """Until `stop`. The model runs on this thread, where a Ctrl-C can end it cleanly.

        The questions that arrive during one batch make up the next.
        """
        in_background(self.serve_forever, 0.05)
        try:
            while True:
                taken = [self.waiting.get()]
                taken += [self.waiting.get() for _ in range(min(self.waiting.qsize(), batch_size - 1))]
                if batch := [job for job in taken if job and job[1].set_running_or_notify_cancel()]:
                    _answer(ask, batch)
                if None in taken:
                    return
        finally:
            self.shutdown()

    def stop(self) -> None:
        self.waiting.put(None)


def _answer(ask: Callable[[list[str]], list[Trajectory]], batch: list[tuple[str, futures.Future]]) -> None:
    try:
        for (_, future), trajectory in zip(batch, ask([question for question, _ in batch]), strict=True):
            future.set_result(trajectory)
    except (UserError, Outage, OSError) as error:
        if not isinstance(error, _OUTAGES) and len(batch) > 1:  # one question may have broken a tool for all
            for job in batch:
                _answer(ask, [job])
            return
        progress.note(f"Failed to answer: {error}")
        for _, future in batch:
            future.set_exception(error)


class _Handler(Handler):
    server: AgentServer

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/v1/models":
            return self.refuse(404, _ROUTES)
        model = {"id": self.server.name, "object": "model", "created": self.server.started, "owned_by": "mrsearch"}
        self.reply(200, {"object": "list", "data": [model]})

    def do_POST(self) -> None:
        if (body := self.read_body(MAX_BODY_BYTES)) is None:
            return
        if self.path.partition("?")[0] != "/v1/chat/completions":
            return self.refuse(404, _ROUTES)
        answer = futures.Future[Trajectory]()
        try:
            self.server.waiting.put_nowait((_question(request := parse_json(body)), answer))
        except (UserError, BadRecord) as error:
            return self.refuse(400, str(error))
        except queue.Full:
            return self.refuse(429, f"{MAX_WAITING} questions are waiting already")
        while futures.wait([answer], 0.5).not_done:
            if self.has_hung_up() and answer.cancel():
                raise ConnectionAbortedError
        if failure := answer.exception():  # its text may show the server's files, and so stays in the log
            return self.refuse(503 if isinstance(failure, _OUTAGES) else 500, "the agent failed: see the server's log")
        if not any((trajectory := answer.result()).turns()):
            return self.refuse(400, "the question is too long for the model's config.context_tokens")
        completion = _completion(trajectory, self.server.name)
        if not request.get("stream"):
            return self.reply(200, completion)
        with_usage = isinstance(options := request.get("stream_options"), dict) and options.get("include_usage")
        events = [*map(json.dumps, _chunks(completion, bool(with_usage))), "[DONE]"]
        self.send(200, "".join(f"data: {event}\n\n" for event in events).encode(), "text/event-stream")

    def refuse(self, status: int, message: str) -> None:
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.reply(status, {"error": {"message": message, "type": kind, "param": None, "code": None}})


def _question(request: Any) -> str:
    messages = request.get("messages") if isinstance(request, dict) else None
    if not (isinstance(messages, list) and messages and isinstance(messages[-1], dict)):
        raise UserError('"messages" must be a list of objects, each with a role and content')
    if request.get("n") not in (None, 1):
        raise UserError('"n" must be 1: for more answers, send more requests')
    if messages[-1].get("role") != "user" or not (question := message_text(messages[-1].get("content")).strip()):
        raise UserError("the last message must be the user's, and hold the question")
    return question


def _completion(trajectory: Trajectory, model: str) -> dict[str, Any]:
    calls = list(trajectory.turns())
    read, written = sum(len(call.context) for call in calls), sum(call.tokens for call in calls)
    message = {"role": "assistant", "content": trajectory.answer or ""}
    finish = "length" if trajectory.overflowed and trajectory.answer is None else "stop"
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        "trajectory": trajectory.to_json(),
    }


def _chunks(completion: dict[str, Any], with_usage: bool) -> list[dict[str, Any]]:
    """The answer is known only after the last episode, so it comes whole."""
    (choice,) = completion["choices"]
    head = {name: completion[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    end = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
    chunks = [
        head | {"choices": [{"index": 0, "delta": choice["message"], "finish_reason": None}]},
        head | {"choices": [end], "trajectory": completion["trajectory"]},
    ]
    return chunks + [head | {"choices": [], "usage": completion["usage"]}] * with_usage
