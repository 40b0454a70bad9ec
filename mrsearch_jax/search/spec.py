"""What a search SPEC names: a place on disk, an index on a cluster, or a /retrieve server."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import expand_home

FORMS = "a folder, es+http(s)://HOST:PORT[,HOST:PORT...]/INDEX or http(s)://HOST:PORT/retrieve"
CREDENTIALS = "set MRSEARCH_ES_API_KEY, or MRSEARCH_ES_USER and MRSEARCH_ES_PASSWORD"


@dataclass(frozen=True)
class Address:
    spec: str
    is_cluster: bool
    nodes: tuple[str, ...]  # scheme://host:port
    path: str  # the index, or the endpoint, after a slash


def parse_spec(spec: str) -> Path | Address:
    # No message here quotes the spec: a malformed one may hold a password anywhere.
    scheme, is_url, rest = spec.partition("://")
    if re.match(r"[^/]*:[^/]*@", spec) or (is_url and re.search("[@?#]", rest)):
        raise UserError(f"the search spec must hold no credentials and no ? or #: {CREDENTIALS}")
    mistyped_url = re.match(r"(es\+)?https?:|[\w.-]+:\d+(/|$)", spec)
    if not (is_url or mistyped_url) and spec.strip() and "\0" not in spec:
        return expand_home(spec)
    if scheme not in ("http", "https", "es+http", "es+https"):
        raise UserError(f"the search spec must be {FORMS}")
    hosts, _, path = rest.partition("/")
    is_cluster = scheme.startswith("es+")
    if is_cluster and not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,254}", path):
        raise UserError("the search spec must end in /INDEX, a name of lower-case letters, digits, '.', '_' and '-'")
    if not is_cluster and not re.fullmatch(r"[!-~]+", path):
        raise UserError("the search spec needs a path, such as /retrieve; a cluster is es+http(s)://HOST:PORT/INDEX")
    nodes = tuple(dict.fromkeys(_node(scheme.removeprefix("es+"), host) for host in hosts.split(",")))
    return Address(spec, is_cluster, nodes, f"/{path}")


def _node(scheme: str, host: str) -> str:
    try:
        if match := re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[1-9]\d*)?", host, re.ASCII):
            port = urlsplit(f"//{host}").port or {"http": 80, "https": 443}[scheme]
            return f"{scheme}://{match[1].lower()}:{port}"
    except ValueError:  # a port out of range, or a bad IPv6 address
        pass
    raise UserError(f"the search spec has a bad HOST:PORT; it must be {FORMS}")


def check_spec(spec: str) -> None:
    """Raises `UserError` if `spec` is malformed or holds credentials. Touches neither disk nor network."""
    parse_spec(spec)
