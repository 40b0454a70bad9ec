"""The checkout, as the hosts get it."""

from __future__ import annotations

import functools
import io
import os
import subprocess
import tarfile
from pathlib import Path

from mrsearch_jax.errors import UserError

CHECKOUT = Path(__file__).absolute().parents[2]

_MAX_MIB = 100
_WITHOUT_GIT = ("pyproject.toml", "README.md", "requirements*.txt", "mrsearch_jax/**/*", "configs/**/*", "launch/**/*")


@functools.cache  # so that a slice that is made again gets the same code
def packed_checkout() -> bytes:
    """Returns a .tar.gz of the files that git does not ignore."""
    if (CHECKOUT / ".git").exists():
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        listed = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE)
        if listed.returncode:
            raise UserError(f"cannot pack {CHECKOUT}")
        files = [CHECKOUT / os.fsdecode(name) for name in listed.stdout.split(b"\0")]
    else:
        files = [file for pattern in _WITHOUT_GIT for file in CHECKOUT.glob(pattern) if file.suffix != ".pyc"]
    packed = _Limited()
    try:
        with tarfile.open(fileobj=packed, mode="w:gz", dereference=True, compresslevel=6) as archive:
            for file in filter(Path.is_file, files):
                archive.add(file, f"./{file.relative_to(CHECKOUT)}")
    except OSError as error:
        raise UserError(f"cannot pack {CHECKOUT}: {error}") from error
    return packed.getvalue()


class _Limited(io.BytesIO):
    def write(self, data: object, /) -> int:
        if self.tell() >= _MAX_MIB << 20:
            raise UserError(f"{CHECKOUT} packs to over {_MAX_MIB} MiB: move data out of it, or have git ignore it")
        return super().write(data)  # type: ignore[arg-type]
