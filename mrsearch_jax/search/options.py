"""Settings shared by the back ends. Secrets are not among them, so that a config is always safe to save."""

from dataclasses import dataclass

from mrsearch_jax.schema import LOGGING, ROLLOUTS, SPEED, Section, field

KINDS = ("bm25", "dense-exact", "dense-approximate", "hybrid", "unknown")


@dataclass(frozen=True)
class SearchOptions(Section):
    """How a retriever is reached, and how a new index is built."""

    timeout: float = field(60.0, "The seconds for which a request waits on a silent server.", ge=0.001, affects=SPEED)
    patience: float = field(300.0, "The seconds for which a failing request is retried.", affects=SPEED)
    batch_size: int = field(64, "The most queries in one request.", ge=1, affects=SPEED)
    concurrency: int = field(4, "The most requests in flight.", ge=1, affects=SPEED)
    cache_size: int = field(20_000, "The number of queries whose results are remembered.", affects=SPEED)
    ca_file: str = field(
        "", "The PEM file of the authority that signed the server's certificate.", file=True, affects=SPEED
    )
    encoder: str = field(
        "",
        "An encoder, as a hub id or a folder. It makes a new index dense and not BM25.",
        file=True,
        recorded=True,
        affects=ROLLOUTS,
    )
    encoder_device: str = field("cpu", "The PyTorch device of the encoder.", affects=SPEED)
    nprobe: int = field(
        0,
        "The lists that an IVF index visits, or HNSW's `efSearch`. 0 means the file's own, and at least 32.",
        le=2**20,
        affects=ROLLOUTS,
    )
    fuse: bool = field(False, "On a cluster with vectors, fuse the ranks of kNN and BM25.", affects=ROLLOUTS)
    on_devices: bool = field(False, "Scan a flat dense index on the run's own devices.", affects=SPEED)
    device_dtype: str = field(
        "bfloat16",
        "How the devices hold the vectors. The host scores their best again in float32.",
        choices=("float32", "bfloat16", "int8"),
        affects=SPEED,
    )
    shards: int = field(
        1,
        "The shards of a new Elasticsearch index. With vectors, at least one for each node in the spec.",
        ge=1,
        affects=SPEED,
    )
    remote_kind: str = field(
        "unknown", "How a /retrieve server ranks, if it does not say so itself.", choices=KINDS, affects=LOGGING
    )

    def __post_init__(self) -> None:
        for name, spec in self.specs():
            spec.check(f"search option {name}", self[name])


DEFAULT_OPTIONS = SearchOptions()
