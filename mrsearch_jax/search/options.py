"""Settings shared by the back ends. Secrets are not among them, so that a config is always safe to save."""

import math
from dataclasses import dataclass, field
from typing import Any

from mrsearch_jax.errors import UserError

KINDS = ("bm25", "dense-exact", "dense-approximate", "unknown")


def _option(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class SearchOptions:
    timeout: float = _option(60.0, "seconds that one request may take")
    patience: float = _option(300.0, "seconds for which a failing request is retried")
    batch_size: int = _option(64, "queries per request")
    concurrency: int = _option(4, "requests in flight")
    cache_size: int = _option(20_000, "queries whose results are remembered")
    ca_file: str = _option("", "PEM file of the authority that signed the server's certificate")
    encoder: str = _option("", "E5 model (hub id or folder); makes a new index dense instead of BM25")
    encoder_device: str = _option("cpu", "PyTorch device of the encoder")
    shards: int = _option(1, "shards of a new Elasticsearch index")
    remote_kind: str = _option("unknown", f"how a /retrieve server ranks, if it does not say: {', '.join(KINDS)}")

    def __post_init__(self) -> None:
        least = {"timeout": 0.001, "patience": 0, "batch_size": 1, "concurrency": 1, "cache_size": 0, "shards": 1}
        for name, minimum in least.items():
            if not minimum <= (value := getattr(self, name)) < math.inf:
                raise UserError(f"search option {name} must be finite and at least {minimum}, not {value}")
        if self.remote_kind not in KINDS:
            raise UserError(f"search option remote_kind must be one of {', '.join(KINDS)}, not {self.remote_kind!r}")


DEFAULT_OPTIONS = SearchOptions()
