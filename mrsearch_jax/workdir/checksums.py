"""The checksums of a folder's files, and the manifest that holds them."""

import errno
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from etils import epath

from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.paths import bucket_errors
from mrsearch_jax.runtime.threads import Workers

MANIFEST = "checksums.json"
_READERS = 8  # on each host
_BLOCK_BYTES = 2**24


def of_files(folder: epath.Path, names: Sequence[str]) -> dict[str, str | None]:
    """Returns each file's SHA-256, or None for one that is lost."""
    with closing(Workers(_READERS)) as workers:
        digests = {name: workers.submit(_sha256, folder / name) for name in names}
        return {name: digest.result() for name, digest in digests.items()}


def of_files_together(folder: epath.Path, names: Sequence[str]) -> dict[str, str | None]:
    """As `of_files`, but every host calls this, and reads its share."""
    shares = multihost.gather(of_files(folder, names[multihost.host_number() :: multihost.count()]))
    return dict(sorted(pair for share in shares for pair in share.items()))


def _sha256(path: epath.Path) -> str | None:
    digest = hashlib.sha256()
    with bucket_errors(path):  # a refusal or an outage says nothing of the file
        try:
            with path.open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    digest.update(block)
        except OSError as error:
            if isinstance(error, FileNotFoundError) or error.errno == errno.EIO:
                return None
            raise
    return digest.hexdigest()


def file_names(folder: epath.Path, prefix: str = "") -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        if path.name and path != folder:  # a bucket may list a folder's placeholder
            yield from file_names(path, f"{prefix}{path.name}/") if path.is_dir() else [prefix + path.name]


def sealed(fields: dict[str, Any]) -> bytes:
    """As JSON that ends with its own checksum."""
    return json.dumps(fields | {"seal": hashlib.sha256(json.dumps(fields).encode()).hexdigest()}, indent=1).encode()


def unsealed(content: bytes) -> dict[str, Any] | None:
    """None unless every byte is as `sealed` wrote it."""
    try:
        fields = json.loads(content)
        return fields if sealed({name: fields[name] for name in fields if name != "seal"}) == content else None
    except (ValueError, TypeError, LookupError, RecursionError):
        return None
