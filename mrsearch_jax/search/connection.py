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
from elastic_transport import ConnectionTimeout, TlsError, TransportError
from elasticsearch import Elasticsearch

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import expand_home
from mrsearch_jax.search.base import SearchError
from mrsearch_jax.search.node import Node, speaks_tls
from mrsearch_jax.search.options import SearchOptions
from mrsearch_jax.search.spec import CREDENTIALS, Address

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 10.0
WARN_SECONDS = 3.0  # a warning comes so soon, so that a mistyped port does not look like a hang
SIGN_IN_SECONDS = 30.0  # for which a cluster may refuse credentials that it has not yet accepted

T = TypeVar("T")
logger = logging.getLogger(__name__)
# The transport logs a traceback for every failed attempt; `Connection.retry` says what matters.
logging.getLogger("elastic_transport").setLevel(logging.ERROR)


class Transient(Exception):
    """A failure that may pass."""


def _authorization() -> tuple[dict[str, str], list[str]]:
    """Returns the header for a cluster, and the strings that no message may show."""
    key = os.environ.get("MRSEARCH_ES_API_KEY", "").strip()
    if key:
        if not re.fullmatch(r"[A-Za-z0-9+/_=-]+", key):
            raise UserError("MRSEARCH_ES_API_KEY must be the base64 `encoded` form of the key")
        return {"authorization": f"ApiKey {key}"}, [key]
    user = os.environ.get("MRSEARCH_ES_USER", "")
    password = os.environ.get("MRSEARCH_ES_PASSWORD", "")
    if bool(user) != bool(password):
        raise UserError("MRSEARCH_ES_USER and MRSEARCH_ES_PASSWORD must be set together")
    if not user:
        return {}, []
    token = base64.b64encode(os.fsencode(f"{user}:{password}")).decode()
    return {"authorization": f"Basic {token}"}, [token, password]


def _private_authority(address: Address, options: SearchOptions) -> dict[str, Any]:
    """Returns the client's arguments for trusting the user's certificate authority, if there is one."""
    if not address.nodes[0].startswith("https"):
        return {}
    if options.ca_file:
        ca_file = str(expand_home(options.ca_file))
        try:
            ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise UserError(f"cannot use the CA file {options.ca_file}: {error}") from None
        return {"ca_certs": ca_file}
    if address.is_cluster and (pem := os.environ.get("MRSEARCH_ES_CA")):
        try:
            return {"ssl_context": ssl.create_default_context(cadata=pem)}
        except (ssl.SSLError, TypeError) as error:
            raise UserError(f"MRSEARCH_ES_CA must be the PEM text of a certificate: {error}") from None
    return {}


class Connection:
    """A connection to the nodes at `address`. Several threads may share it."""

    def __init__(self, address: Address, options: SearchOptions, credentials_are_right: bool = False) -> None:
        self._address = address
        self._options = options
        self._headers, self._secrets = _authorization() if address.is_cluster else ({}, [])
        self._credentials_are_right = credentials_are_right  # as the caller knows, or as a reply has shown
        self._first_refused_at: float | None = None
        self._has_answered = False
        self._warned_at = 0.0
        self._closed = threading.Event()
        # The client class refuses any server but Elastic's own. Its transport talks to all of them.
        self._transport = Elasticsearch(
            list(address.nodes),
            node_class=Node,
            connections_per_node=options.concurrency,
            # A silent node costs a whole time-out at each try, so tries become rare while another node answers.
            dead_node_backoff_factor=5,
            max_dead_node_backoff=600,
            meta_header=False,
            **_private_authority(address, options),
        ).transport

    def request(self, method: str, target: str, body: Any = None, *, accept: tuple[int, ...] = ()) -> Any:
        """Tries each node once, and returns the first answer.

        A body that is a list is sent as NDJSON. The statuses in `accept` do not count as failures.
        """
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
                retry_on_status=(401, 429, 502, 503, 504),
            )
        except TransportError as error:
            raise self._transport_failure(error) from None
        self._has_answered = True
        if meta.status >= 300 and meta.status not in accept:
            raise self.failure(meta.status, reply.get("error", reply) if isinstance(reply, dict) else reply)
        if not isinstance(reply, dict):
            raise Transient(f"HTTP {meta.status}, but not a JSON object: {self.quote(reply)}")
        self._credentials_are_right = True
        return reply

    def _transport_failure(self, error: TransportError) -> Exception:
        """Returns what to raise when no node has answered. Before the very first answer, TLS may be set up wrongly."""
        spec = self._address.spec
        cause = self.quote(error.__cause__ or error.message)
        if not self._has_answered and not isinstance(error, ConnectionTimeout):
            if isinstance(error, TlsError) and not _hung_up(error):
                return SearchError(f"TLS with {spec} failed (is ca_file right?): {cause}")
            # A TLS port hangs up on plain HTTP without a word.
            if self._address.nodes[0].startswith("http:") and any(map(speaks_tls, self._address.nodes)):
                return SearchError(f"{spec} expects TLS: write {spec.replace('http:', 'https:', 1)}")
        return Transient(f"{type(error).__name__}: {cause}")

    def failure(self, status: int, error: object) -> Exception:
        """Returns what to raise for a failed request, or for a failed item inside a successful one."""
        if isinstance(error, dict) and "type" in error:
            error = f"{error['type']}: {error.get('reason')}"
        detail = f"HTTP {status}: {self.quote(error)}"
        if status in (408, 429) or status >= 500:
            return Transient(detail)
        hint = f" ({CREDENTIALS})" if status in (401, 403) and self._address.is_cluster else ""
        if status == 401 and self._refusal_may_pass():
            return Transient(f"it is starting, or the credentials are wrong{hint}: {detail}")
        return SearchError(f"{self._address.spec} refused a request{hint}: {detail}")

    def _refusal_may_pass(self) -> bool:
        """Returns whether a 401 is worth retrying.

        Until a restarted Elasticsearch has recovered its security index, it answers the right credentials exactly as it
        answers wrong ones.
        """
        if not self._headers:
            return False
        now = time.monotonic()
        self._first_refused_at = self._first_refused_at or now
        return self._credentials_are_right or now - self._first_refused_at < SIGN_IN_SECONDS

    def quote(self, reply: object) -> str:
        """Returns a server's words as one short line, without any secret that it echoed."""
        text = str(reply)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        printable = "".join(character if character.isprintable() else " " for character in text[:300])
        return " ".join(printable.split())

    def retry(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt` until it succeeds or the patience runs out."""
        started = time.monotonic()
        patience = self._options.patience
        spec = self._address.spec

        def once() -> T:
            if self._closed.is_set():
                raise SearchError(f"the connection to {spec} was closed")
            try:
                return attempt()
            except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
                raise Transient(f"a reply of the wrong shape ({self.quote(repr(error))})") from None

        def warn(state: Any) -> None:
            if state.seconds_since_start > WARN_SECONDS and self._warned_at < started:  # once, not once per thread
                self._warned_at = time.monotonic()
                logger.warning("Retrying %s for up to %g s: %s", spec, patience, state.outcome.exception())

        def pause(seconds: float) -> None:
            self._closed.wait(min(seconds, started + patience - time.monotonic()))

        jitter = tenacity.wait_random(-FIRST_PAUSE_SECONDS / 2, 0)
        retrying = tenacity.Retrying(
            sleep=pause,
            stop=tenacity.stop_after_delay(patience),
            wait=tenacity.wait_exponential(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS) + jitter,
            retry=tenacity.retry_if_exception_type(Transient),
            before_sleep=warn,
            reraise=True,
        )
        try:
            return retrying(once)
        except Transient as error:
            waited = time.monotonic() - started
            raise SearchError(f"{spec} is unavailable; gave up after {waited:.0f} s: {error}") from None

    def call(self, method: str, target: str, body: Any = None, *, accept: tuple[int, ...] = ()) -> Any:
        """Does what `request` does, with retries."""
        return self.retry(lambda: self.request(method, target, body, accept=accept))

    def close(self) -> None:
        self._closed.set()
        self._transport.close()


def _hung_up(error: TlsError) -> bool:
    """Returns whether the server closed the connection during the handshake, as a proxy before a starting one does."""
    wrapped = error.__cause__.args if error.__cause__ else ()
    return any(isinstance(reason, ssl.SSLEOFError | ssl.SSLZeroReturnError) for reason in wrapped)
