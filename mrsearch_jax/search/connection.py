"""JSON over HTTP to one or more nodes, with time-outs, fail-over and patient retries."""

import base64
import logging
import os
import re
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import tenacity
from elastic_transport import TlsError, TransportError
from elasticsearch import Elasticsearch

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import expand_home
from mrsearch_jax.search.base import SearchError
from mrsearch_jax.search.node import Node, speaks_tls
from mrsearch_jax.search.options import SearchOptions
from mrsearch_jax.search.spec import CREDENTIALS, Address

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 10.0
WARN_SECONDS = 3.0  # so that a mistyped port does not look like a hang

T = TypeVar("T")
logger = logging.getLogger(__name__)
# It logs a traceback for every failed attempt; `Connection.retry` says what matters.
logging.getLogger("elastic_transport").setLevel(logging.ERROR)


class Transient(Exception):
    """A failure that may pass."""


def _authorization() -> tuple[dict[str, str], list[str]]:
    """The header for a cluster, and the strings that no message may show."""
    key, user, password = (os.environ.get(f"MRSEARCH_ES_{name}", "") for name in ("API_KEY", "USER", "PASSWORD"))
    if key := key.strip():
        if not re.fullmatch(r"[A-Za-z0-9+/_=-]+", key):
            raise UserError("MRSEARCH_ES_API_KEY must be the base64 `encoded` form of the key")
        return {"authorization": f"ApiKey {key}"}, [key]
    if bool(user) != bool(password):
        raise UserError("MRSEARCH_ES_USER and MRSEARCH_ES_PASSWORD must be set together")
    token = base64.b64encode(os.fsencode(f"{user}:{password}")).decode()
    return ({"authorization": f"Basic {token}"}, [token, password]) if user else ({}, [])


class Connection:
    def __init__(self, address: Address, options: SearchOptions) -> None:
        self._address, self._options = address, options
        self._headers, self._secrets = _authorization() if address.is_cluster else ({}, [])
        self._closed, self._warned = threading.Event(), 0.0
        self._maybe_tls = address.nodes[0].startswith("http:")  # until a node has answered
        tls: dict[str, Any] = {}
        if address.nodes[0].startswith("https") and options.ca_file:
            tls["ca_certs"] = str(expand_home(options.ca_file))
            try:
                ssl.create_default_context(cafile=tls["ca_certs"])
            except OSError as error:
                raise UserError(f"cannot use the CA file {options.ca_file}: {error}") from None
        elif address.is_cluster and address.nodes[0].startswith("https") and (pem := os.environ.get("MRSEARCH_ES_CA")):
            try:
                tls["ssl_context"] = ssl.create_default_context(cadata=pem)
            except (ssl.SSLError, TypeError) as error:
                raise UserError(f"MRSEARCH_ES_CA must be the PEM text of a certificate: {error}") from None
        # The client class refuses any server but Elastic's own. Its transport talks to all of them.
        self._transport = Elasticsearch(
            list(address.nodes),
            node_class=Node,
            connections_per_node=options.concurrency,
            # A silent node costs a whole time-out at each try, so tries become rare while another node answers.
            dead_node_backoff_factor=5,
            max_dead_node_backoff=600,
            meta_header=False,
            **tls,
        ).transport

    def request(self, method: str, target: str, body: Any = None, *, accept: tuple[int, ...] = ()) -> Any:
        """One try of each node, until one answers. A list is sent as NDJSON; statuses in `accept` are no failures."""
        content_type = "application/x-ndjson" if isinstance(body, list) else "application/json"
        try:
            meta, reply = self._transport.perform_request(
                method,
                target,
                body=body,
                headers={"accept": "application/json", "content-type": content_type, **self._headers},
                request_timeout=self._options.timeout,
                max_retries=len(self._address.nodes) - 1,
                retry_on_timeout=True,
                retry_on_status=(429, 502, 503, 504),
            )
        except TransportError as error:
            cause = self.quote(error.errors[0] if error.errors else error.message)
            if isinstance(error, TlsError) and re.search("CERTIFICATE|WRONG_VERSION|RECORD_LAYER|hostname", cause):
                raise SearchError(f"TLS with {self._address.spec} failed (is ca_file right?): {cause}") from None
            # A TLS port hangs up on plain HTTP without a word.
            if self._maybe_tls and "aborted" in cause and any(map(speaks_tls, self._address.nodes)):
                secure = self._address.spec.replace("http:", "https:", 1)
                raise SearchError(f"{self._address.spec} expects TLS: write {secure}") from None
            raise Transient(f"{type(error).__name__}: {cause}") from None
        self._maybe_tls = False
        if meta.status >= 300 and meta.status not in accept:
            raise self.failure(meta.status, reply.get("error", reply) if isinstance(reply, dict) else reply)
        if not isinstance(reply, dict):
            raise Transient(f"HTTP {meta.status}, but not a JSON object: {self.quote(reply)}")
        return reply

    def failure(self, status: int, error: object) -> Exception:
        """What to raise for a failed request, or for a failed item inside a successful one."""
        if isinstance(error, dict) and "type" in error:
            error = f"{error['type']}: {error.get('reason')}"
        detail = f"HTTP {status}: {self.quote(error)}"
        if status in (408, 429) or status >= 500:
            return Transient(detail)
        hint = f" ({CREDENTIALS})" if status in (401, 403) and self._address.is_cluster else ""
        return SearchError(f"{self._address.spec} refused a request{hint}: {detail}")

    def quote(self, reply: object) -> str:
        """A server's words as one short line, without any secret that it echoed."""
        text = str(reply)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())

    def retry(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt` until it succeeds or the patience runs out."""
        started, patience, spec = time.monotonic(), self._options.patience, self._address.spec

        def once() -> T:
            if self._closed.is_set():
                raise SearchError(f"the connection to {spec} was closed")
            try:
                return attempt()
            except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
                raise Transient(f"a reply of the wrong shape ({self.quote(repr(error))})") from None

        def warn(state: Any) -> None:
            if state.seconds_since_start > WARN_SECONDS and self._warned < started:  # once, not once per thread
                self._warned = time.monotonic()
                logger.warning("Retrying %s for up to %g s: %s", spec, patience, state.outcome.exception())

        def pause(seconds: float) -> None:
            self._closed.wait(min(seconds, started + patience - time.monotonic()))

        jitter = tenacity.wait_random(-FIRST_PAUSE_SECONDS / 2, 0)
        wait = tenacity.wait_exponential(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS) + jitter
        again, stop = tenacity.retry_if_exception_type(Transient), tenacity.stop_after_delay(patience)
        try:
            return tenacity.Retrying(pause, stop, wait, again, before_sleep=warn, reraise=True)(once)
        except Transient as error:
            waited = time.monotonic() - started
            raise SearchError(f"{spec} is unavailable; gave up after {waited:.0f} s: {error}") from None

    def call(self, method: str, target: str, body: Any = None, *, accept: tuple[int, ...] = ()) -> Any:
        return self.retry(lambda: self.request(method, target, body, accept=accept))

    def close(self) -> None:
        self._closed.set()
        self._transport.close()
