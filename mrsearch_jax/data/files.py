"""From a path to text. Compression, archives and encodings are told by content, never by the file's name."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from mrsearch_jax.errors import UserError
from mrsearch_jax.paths import as_path, expand_home, is_remote

MAX_RECORD_CHARS = 1 << 24
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters"
_MAX_LAYERS = 4
_BLOCK = 1 << 16
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_REFUSED = {
    b"PK\x03\x04": "a zip archive or a workbook: unzip it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document: save it as CSV or text",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard: unpack it with unzstd",
    b"%PDF-": "a PDF: convert it to text",
    b"version https://git-lfs": "a Git LFS pointer: fetch the data with `git lfs pull`",
}


def source_path(source: str | os.PathLike[str]) -> Path:
    """A local path, or a bucket's path that behaves like one."""
    name = os.fspath(source)
    if is_remote(name):
        return cast(Path, as_path(name))
    if not name:
        raise UserError("the name of the data source is empty")
    return expand_home(name)


@contextmanager
def storage_errors(place: object) -> Iterator[None]:
    """Reports the refusals of a bucket's client, which are not all `OSError`s, as the user's to put right."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in ("gcsfs", "google", "aiohttp"):
            raise
        raise UserError(f"{place}: {error}") from error


@contextmanager
def open_content(path: Path) -> Iterator[tuple[bytes, BinaryIO]]:
    """The first bytes of what a file holds under any compression and tar, and a stream of all of it."""
    try:
        with path.open("rb") as file:
            head, stream = _peek(file)
            archives = []
            for _ in range(_MAX_LAYERS + 1):
                if opener := next((o for magic, o in _DECOMPRESSORS.items() if re.match(magic, head)), None):
                    head, stream = _peek(opener(stream))
                elif head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
                    members = _tar_files(stream)
                    archives.append((members, stream))
                    head, stream = _peek(next(members, io.BytesIO()))
                else:
                    break
            else:
                raise UserError(f"{path}: more than {_MAX_LAYERS} layers of compression or archives")
            for magic, advice in _REFUSED.items():
                if head.startswith(magic):
                    raise UserError(f"{path}: this is {advice}")
            yield head, stream
            for members, outer in reversed(archives):
                if next(members, None):
                    raise UserError(f"{path}: the archive holds several files: unpack it and name one")
                while outer.read(_BLOCK):  # gzip's checksum lies after the end of the archive
                    pass
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, tarfile.TarError) as error:
        raise UserError(f"{path}: the file is cut short or damaged ({error})") from None
    except OSError as error:
        reason = "no such file" if isinstance(error, FileNotFoundError) else error.strerror or error
        raise UserError(f"{path}: {reason}") from None


def text_blocks(path: Path, head: bytes, stream: BinaryIO) -> Iterator[str]:
    """The text in blocks of whole lines that end in "\\n". Only a line beyond the record limit is split."""
    encoding = _encoding(head)
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    line = 1
    utf8 = True if head.startswith(codecs.BOM_UTF8) else None  # unknown until the first non-ASCII block
    try:
        while block := text.read(_BLOCK) + text.readline(MAX_RECORD_CHARS):
            if "\0" in block:
                line += block.count("\n", 0, block.index("\0"))
                raise UserError(f"{path}, line {line}: a NUL byte: the file is binary or damaged")
            if not block.isascii():
                block, utf8 = _settle_encoding(block, utf8, path, line)
            yield block
            line += block.count("\n")
    except UnicodeError as error:
        raise UserError(f"{path}, line {line} or later: not valid {encoding} ({error})") from None


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if re.match(rb"(?:[^\0]\0){2}", head):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[^\0]){2}", head) else "utf-8-sig"


def _settle_encoding(block: str, utf8: bool | None, path: Path, line: int) -> tuple[str, bool]:
    """Keeps UTF-8, and falls back on the Windows-1252 of spreadsheets only if none of the file was UTF-8."""
    stray = re.search("[\udc80-\udcff]", block)  # bytes that did not decode
    if not stray and utf8 is not False:
        return block, True
    valid = re.search("[^\0-\x7f\udc80-\udcff]", block)
    # Western text has no long runs of accents, and Windows-1252 leaves five bytes undefined.
    foreign = re.search("[\udcc0-\udcff]{4}|[\udc80-\udcff]{6}|[\udc81\udc8d\udc8f\udc90\udc9d]", block)
    fault = (stray if utf8 or (valid and utf8 is None) else valid) or foreign
    if fault:
        line += block.count("\n", 0, fault.start())
        raise UserError(f"{path}, line {line}: the text is in a mixed or unknown encoding: save it as UTF-8")
    if utf8 is None:
        logging.getLogger(__name__).warning("%s is not UTF-8, so it is read as Windows-1252", path)
    return block.encode("utf-8", "surrogateescape").decode("cp1252"), False


def _tar_files(stream: BinaryIO) -> Iterator[Any]:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            if member.isfile() and not Path(member.name).name.startswith("."):  # macOS adds hidden companions
                yield archive.extractfile(member)


def _peek(stream: Any) -> tuple[bytes, BinaryIO]:
    head = stream.read(512)
    return head, io.BufferedReader(_Rewound(head, stream), _BLOCK)


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since pipes and tar members cannot seek."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
