"""One HTTP node, where the client library's own behaviour will not do."""

import socket
import ssl
import threading
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from elastic_transport import NodeConfig, Urllib3HttpNode

PROBE_SECONDS = 2.0


class _WithDeadline:
    """Limits the whole reply. A socket's time-out limits only the silence between two bytes."""

    sock: socket.socket
    timeout: float

    def getresponse(self) -> Any:
        sock, late = self.sock, threading.Event()

        def cut_off() -> None:
            late.set()
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)  # below TLS, whose state the reading thread owns

        timer = threading.Timer(self.timeout, cut_off)
        timer.daemon = True
        timer.start()
        try:
            return super().getresponse()  # type: ignore[misc]  # reads the body too
        finally:
            timer.cancel()
            if late.is_set():
                raise TimeoutError("the reply did not end in time")


class Node(Urllib3HttpNode):
    def __init__(self, config: NodeConfig) -> None:
        super().__init__(config)
        pool: Any = self.pool
        pool.ConnectionCls = type(pool.ConnectionCls.__name__, (_WithDeadline, pool.ConnectionCls), {})
        if config.ca_certs:
            # Python 3.13 refuses an authority that has no key usage, as those of Elasticsearch before April 2025.
            # The chain and the host name are checked all the same.
            pool.conn_kw["ssl_context"].verify_flags &= ~ssl.VERIFY_X509_STRICT


def speaks_tls(node: str) -> bool:
    """Whether a handshake succeeds. Nothing is sent over it."""
    address = urlsplit(node)
    try:
        return bool(ssl.get_server_certificate((str(address.hostname), address.port or 0), timeout=PROBE_SECONDS))
    except OSError:
        return False
