"""TLS with one node of a search server."""

import ssl
from typing import Any
from urllib.parse import urlsplit

from elastic_transport import NodeConfig, Urllib3HttpNode

PROBE_SECONDS = 2.0


class Node(Urllib3HttpNode):
    """Accepts an authority that has no key usage, as those that Elasticsearch made before April 2025.

    Python 3.13 would refuse it. The chain and the host name are checked all the same.
    """

    def __init__(self, config: NodeConfig) -> None:
        super().__init__(config)
        if config.ca_certs:
            pool: Any = self.pool
            pool.conn_kw["ssl_context"].verify_flags &= ~ssl.VERIFY_X509_STRICT


def speaks_tls(node: str) -> bool:
    """Returns whether a TLS handshake with the node succeeds. Nothing is sent over it."""
    address = urlsplit(node)
    try:
        return bool(ssl.get_server_certificate((str(address.hostname), address.port or 0), timeout=PROBE_SECONDS))
    except OSError:
        return False
