"""What our HTTP servers share: a thread for each connection, JSON replies, and a limit on a request's size."""

import json
import select
import socket
import socketserver
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from mrsearch_jax.errors import UserError


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 256  # every host of a pod connects at the same moment

    def __init__(self, host: str, port: int, route: str, handler: type["Handler"]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), handler)
        except (OSError, OverflowError) as error:
            raise UserError(f"cannot listen on {host}:{port}: {error}") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}{route}"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keeps connections open
    disable_nagle_algorithm = True
    timeout = 600  # frees the thread of a client that has vanished

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client gave up
            super().handle()

    def read_body(self, limit: int) -> bytes | None:
        """None if it has been refused."""
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            self.refuse(411, "the request needs a Content-Length")
        elif len(length) > 18 or int(length) > limit:
            self.refuse(413, f"the body may have at most {limit:,} bytes")
        else:
            return self.rfile.read(int(length))
        return None

    def has_hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        return bool(poll.poll(0)) and not self.connection.recv(1, socket.MSG_PEEK)

    def refuse(self, status: int, message: str) -> None:
        self.reply(status, {"error": message})

    def reply(self, status: int, reply: dict[str, Any]) -> None:
        self.send(status, json.dumps(reply).encode(), "application/json")

    def send(self, status: int, body: bytes, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        if status != 200:  # the body may be unread
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def parse_json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise UserError("the body is not JSON, or is nested too deeply") from None
