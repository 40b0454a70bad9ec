"""What our HTTP servers share: a FastAPI application on a socket, JSON requests, and a limit on their size."""

import json
import socket
import threading
from collections.abc import Callable
from typing import Any, Self

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.threads import in_background


class Server:
    """It listens from the start, so that a taken port shows at once. A subclass adds its routes to `app`."""

    def __init__(self, host: str, port: int, route: str, describe: Callable[[int, str], Any]) -> None:
        """`describe` gives the body of a refusal from its status and its message."""
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=2048)
        except (OSError, OverflowError) as error:
            raise UserError(f"cannot listen on {host}:{port}: {error}") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server_address = self._socket.getsockname()
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}{route}"

        async def refuse(_: Request, error: Any) -> Response:
            return json_reply(describe(error.status_code, error.detail), error.status_code)

        self.app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: refuse})
        limits: dict[str, Any] = {"timeout_keep_alive": 600, "timeout_graceful_shutdown": 1}
        self._uvicorn = uvicorn.Server(uvicorn.Config(self.app, log_config=None, access_log=False, **limits))
        self._ended = threading.Event()

    def serve_forever(self) -> None:
        """Until `shutdown` or a Ctrl-C. On a thread of its own, uvicorn leaves the process's signals alone."""
        serving = in_background(self._uvicorn.run, [self._socket])
        serving.add_done_callback(lambda _: self._ended.set())
        serving.result()

    def shutdown(self) -> None:
        self._uvicorn.should_exit = True
        if self._uvicorn.started:
            self._ended.wait(5)
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


async def read_json(request: Request, limit: int) -> Any:
    """Returns the request's body. One that says it has more than `limit` bytes is refused unread."""
    too_large, body = HTTPException(413, f"the body may have at most {limit:,} bytes"), bytearray()
    if int(request.headers.get("Content-Length", 0)) > limit:
        raise too_large
    async for chunk in request.stream():
        if len(body := body + chunk) > limit:
            raise too_large
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise HTTPException(400, "the body is not JSON, or is nested too deeply") from None


def json_reply(reply: Any, status: int = 200) -> Response:
    """In ASCII, since a text may hold a lone surrogate, which UTF-8 cannot."""
    return Response(json.dumps(reply), status, media_type="application/json")
