"""From a path to text. Compression, archives and encodings are told by content, never by the file's name."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile, ZipFile

from mrsearch_jax.data.fields import warn
from mrsearch_jax.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD_CHARS = 1 << 24
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters"
PARQUET, ARROW_FILE, ZIP, OLD_WORKBOOK = b"PAR1", b"ARROW1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_MAX_LAYERS, _BLOCK = 4, 1 << 16
_CODECS: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh[1-9]1AY": bz2, rb"\xfd7zXZ": lzma, rb"\x28\xb5\x2f\xfd": zstd}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, gzip.BadGzipFile, tarfile.TarError, BadZipFile)
_REFUSED = {b"%PDF-": "a PDF: convert it to text", b"version https://git-lfs": "a pointer: run `git lfs pull`"}
_DECODED, _STRAY = re.compile("[^\0-\x7f\udc80-\udcff]"), re.compile("[\udc80-\udcff]")  # when read as UTF-8


class _Stream(io.BufferedReader):
    def seekable(self) -> bool:
        return False  # a member of a tar raises when it is asked


@contextmanager
def open_content(path: Path) -> Iterator[tuple[bytes, BinaryIO]]:
    """The first bytes of what a file holds under any compression and archive, and a stream of all of it."""
    try:
        with path.open("rb") as file:
            yield from _unpacked(path, file, 0)
    except (*_DAMAGE, RuntimeError) as error:  # the last is how a zip asks for a password
        raise UserError(f"{path}: the file is cut short or damaged, or packed in an unknown way ({error})") from None
    except OSError as error:
        reason = "no such file" if isinstance(error, FileNotFoundError) else error.strerror or error
        raise UserError(f"{path}: {reason}") from None


def _unpacked(path: Path, file: Any, layers: int) -> Iterator[tuple[bytes, BinaryIO]]:
    if layers > _MAX_LAYERS:
        raise UserError(f"{path}: more than {_MAX_LAYERS} layers of compression or archives")
    stream: Any = (peeked := _Stream(file, _BLOCK))
    head, members = peeked.peek()[:512], None
    if advice := next((advice for magic, advice in _REFUSED.items() if head.startswith(magic)), None):
        raise UserError(f"{path}: this is {advice}")
    if head.startswith((PARQUET, ARROW_FILE, ZIP, OLD_WORKBOOK)):  # these keep their index at the end
        stream = file if not layers and file.seekable() else io.BytesIO(peeked.read())
    if codec := next((codec for magic, codec in _CODECS.items() if re.match(magic, head)), None):
        members = iter([("content", codec.open(stream))])
    elif head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
        tar = tarfile.open(fileobj=stream, mode="r|")  # noqa: SIM115 (it owns no file)
        members = ((member.name, tar.extractfile(member)) for member in tar if member.isfile())
    elif head.startswith(ZIP) and not {"[Content_Types].xml", "mimetype"} & set((zip_ := ZipFile(stream)).namelist()):
        members = ((member.filename, zip_.open(member)) for member in zip_.infolist() if not member.is_dir())
    if members is None:
        yield head, stream
        return
    visible = (content for name, content in members if not Path(name).name.startswith("."))  # macOS adds companions
    yield from _unpacked(path, next(visible, io.BytesIO()), layers + 1)
    if next(visible, None):
        raise UserError(f"{path}: the archive holds several files: unpack it and name one")
    while stream.read(_BLOCK):  # gzip's checksum lies after the end of a tar
        pass


def text_blocks(path: Path, head: bytes, stream: BinaryIO) -> Iterator[str]:
    """The text in blocks of whole lines that end in "\\n". Only a line beyond the record limit is split."""
    text = io.TextIOWrapper(stream, encoding := json.detect_encoding(head), errors="surrogateescape")
    line, is_unicode, legacy = 1, False, ""
    try:
        while block := text.read(_BLOCK) + text.readline(MAX_RECORD_CHARS):
            if (nul := block.find("\0")) >= 0:
                line += block.count("\n", 0, nul)
                raise UserError(f"{path}, line {line}: a NUL byte: the file is binary or damaged")
            stray = 0 if block.isascii() else len(_STRAY.findall(block))
            decoded = len(_DECODED.findall(block)) if stray else not block.isascii()
            is_unicode |= decoded >= max(stray, 1)  # other encodings look like UTF-8 only here and there, by chance
            if is_unicode and (stray or legacy):
                line += block.count("\n", 0, found.start() if (found := _STRAY.search(block)) else 0)
                raise UserError(f"{path}, line {line}: the text is in a mixed or unknown encoding: save it as UTF-8")
            if stray and not legacy:
                legacy = _detected(block.encode("utf-8", "surrogateescape"))
                warn(f"{path} is not UTF-8, so it is read as {legacy}")
            yield block.encode("utf-8", "surrogateescape").decode(legacy) if legacy else block
            line += block.count("\n")
    except UnicodeError as error:
        raise UserError(f"{path}, line {line} or later: not valid {legacy or encoding} ({error})") from None


def _detected(content: bytes) -> str:
    import chardet

    return chardet.detect(content, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"] or "utf-8"
