"""Serves an agent, searches and episodes included, as if it were a chat model."""

import asyncio
import json
import queue
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from typing import Any

from fastapi import HTTPException, Request, Response

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.data.fields import BadRecord
from mrsearch_jax.data.messages import message_text
from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.serving import Server, json_reply, read_json
from mrsearch_jax.runtime.threads import in_background
from mrsearch_jax.search.base import SearchError

MAX_BODY_BYTES = 1 << 20
MAX_WAITING = 512  # questions
# The values that the agent can honour, of the parameters that would change the form of its reply.
_ONLY: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "logprobs": (False,),
    "stop": ([],),
}
_OUTAGES = (Outage, SearchError)
_ROUTES = "the endpoints are POST /v1/chat/completions and GET /v1/models"


class AgentServer(Server):
    def __init__(self, name: str, host: str, port: int) -> None:
        self.name, self.started = name, int(time.time())
        self.waiting: queue.Queue[tuple[str, futures.Future[Trajectory]] | None] = queue.Queue(MAX_WAITING)
        super().__init__(host, port, "/v1", _refusal)
        self.app.get("/v1/models")(self._models)
        self.app.post("/v1/chat/completions")(self._complete)

    def answer_with(self, ask: Callable[[list[str]], list[Trajectory]], batch_size: int, chat: Chat) -> None:
        """Until `stop`. The model runs on this thread, where a Ctrl-C can end it cleanly.

        The questions that arrive during one batch make up the next. `chat` counts an answer's tokens.
        """
        self._chat = chat
        in_background(self.serve_forever)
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

    async def _models(self) -> Response:
        model = {"id": self.name, "object": "model", "created": self.started, "owned_by": "mrsearch"}
        return json_reply({"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> Response:
        body, answer = await read_json(request, MAX_BODY_BYTES), futures.Future[Trajectory]()
        try:
            question, max_tokens = _question(body), _max_tokens(body)
            self.waiting.put_nowait((question, answer))
        except (UserError, BadRecord) as error:
            raise HTTPException(400, str(error)) from None
        except queue.Full:
            raise HTTPException(429, f"{MAX_WAITING} questions are waiting already") from None
        awaited = asyncio.wrap_future(answer)
        while (await asyncio.wait([awaited], timeout=0.5))[1]:
            if await request.is_disconnected() and answer.cancel():
                return Response()
        if failure := awaited.exception():  # its text may show the server's files, and so stays in the log
            raise HTTPException(503 if isinstance(failure, _OUTAGES) else 500, "the agent failed: see the server's log")
        if not any((trajectory := answer.result()).turns()):
            raise HTTPException(400, "the question is too long for the model's config.context_tokens")
        text = trajectory.answer or ""
        if max_tokens and len(self._chat.encode(text)) > max_tokens:
            text = self._chat.decode(self._chat.shorten(text, max_tokens))
        completion = _completion(trajectory, text, self.name)
        if not body.get("stream"):
            return json_reply(completion)
        with_usage = isinstance(options := body.get("stream_options"), dict) and options.get("include_usage")
        events = [*map(json.dumps, _chunks(completion, bool(with_usage))), "[DONE]"]
        return Response("".join(f"data: {event}\n\n" for event in events), media_type="text/event-stream")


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


def _refusal(status: int, message: str) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {
        "error": {"message": _ROUTES if status in (404, 405) else message, "type": kind, "param": None, "code": None}
    }


def _max_tokens(request: dict[str, Any]) -> int | None:
    limit = request.get("max_completion_tokens", request.get("max_tokens"))
    if limit is not None and not (type(limit) is int and limit > 0):
        raise UserError('"max_tokens" must be a whole number above 0')
    return limit


def _question(request: Any) -> str:
    messages = request.get("messages") if isinstance(request, dict) else None
    if not (isinstance(messages, list) and messages and isinstance(messages[-1], dict)):
        raise UserError('"messages" must be a list of objects, each with a role and content')
    for name, honoured in _ONLY.items():
        if request.get(name) not in (None, *honoured):
            raise UserError(
                f'"{name}" must be {json.dumps(honoured[0])}, or be left out: the agent gives one plain answer'
            )
    if messages[-1].get("role") != "user" or not (question := message_text(messages[-1].get("content")).strip()):
        raise UserError("the last message must be the user's, and hold the question")
    if len(messages) > 1:
        raise UserError("the agent takes one question, and would not see earlier messages: send that message alone")
    return question


def _completion(trajectory: Trajectory, text: str, model: str) -> dict[str, Any]:
    calls = list(trajectory.turns())
    read, written = sum(len(call.context) for call in calls), sum(call.tokens for call in calls)
    message = {"role": "assistant", "content": text}
    is_cut = trajectory.overflowed if trajectory.answer is None else text != trajectory.answer
    finish = "length" if is_cut else "stop"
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
