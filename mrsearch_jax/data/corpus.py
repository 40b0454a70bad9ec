"""Passages from wiki-18, DPR, BEIR and the like, or cut from a folder of documents."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mrsearch_jax.data.documents import DOCUMENT_SUFFIXES, document_passages
from mrsearch_jax.data.fields import BadRecord, Record, Schema, as_text, first_present, missing, with_field_names
from mrsearch_jax.data.files import source_path, storage_errors
from mrsearch_jax.data.records import DATA_SUFFIX, Source, is_tfds, natural_order, read_records
from mrsearch_jax.data.table_records import NoHeader
from mrsearch_jax.data.types import Passage
from mrsearch_jax.data.wiki18 import unquoted
from mrsearch_jax.errors import UserError

_ID = ("id", "docid", "pid", "passageid")
_TEXT = ("text", "contents", "content", "passage", "paragraphtext", "body")
_SCHEMA = Schema((_TEXT,), (*_ID, "title"), wrappers=("data", "passages", "documents", "corpus"))
# In prose, a line that says "Contents" is no header.
_SCHEMA_IN_TEXT_FILE = replace(_SCHEMA, required=(_TEXT, _SCHEMA.optional))


def read_corpus(source: Source) -> Iterator[Passage]:
    """Streams passages in the source's order. None is dropped, since row k of a dense index is passage k."""
    passages = _record_passages(source) if is_tfds(source) else _path_passages(source_path(source))
    has_text = False
    with storage_errors(source):
        for passage in passages:
            has_text = has_text or bool(passage.text)
            yield passage
    if not has_text:
        raise UserError(f"{os.fspath(source)}: there are no passages with text in it")


def _path_passages(path: Path) -> Iterator[Passage]:
    if path.is_dir():
        yield from _folder_passages(path)
    elif path.suffix.lower() == ".txt":  # prose, or a spreadsheet's "Unicode text"
        try:
            yield from _record_passages(path, _SCHEMA_IN_TEXT_FILE)
        except NoHeader:
            yield from document_passages(path, path.name)
    elif path.suffix.lower() in DOCUMENT_SUFFIXES:
        yield from document_passages(path, path.name)
    else:
        yield from _record_passages(path)


def _folder_passages(folder: Path) -> Iterator[Passage]:
    for name in ("corpus.jsonl", "corpus.jsonl.gz"):  # BEIR keeps queries and judgements beside it
        if (folder / name).exists():
            return _record_passages(folder / name)
    documents: list[Path] = []
    others: list[Path] = []
    for file in _walk(folder, frozenset()):
        (documents if file.suffix.lower() in DOCUMENT_SUFFIXES else others).append(file)
    only_notes = all(file.stem.lower() in ("readme", "license") for file in documents)
    if only_notes and any(DATA_SUFFIX.search(file.name) for file in others):
        return _record_passages(folder)
    if others:
        message = "%s: skipped %d files that are not .txt or .md, such as %s"
        logging.getLogger(__name__).warning(message, folder, len(others), others[0].name)
    return (passage for file in documents for passage in document_passages(file, str(file.relative_to(folder))))


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve() if isinstance(folder, Path) else folder
    if real in above:  # a link back to a parent
        return
    for entry in sorted(folder.iterdir(), key=natural_order):
        if not entry.name.startswith("."):
            yield from _walk(entry, above | {real}) if entry.is_dir() else [entry]


def _record_passages(source: Source, schema: Schema = _SCHEMA) -> Iterator[Passage]:
    for position, (place, record) in enumerate(read_records(source, schema)):
        try:
            yield _passage(with_field_names(record), position)
        except BadRecord as error:
            raise UserError(f"{place}: {error}") from None


def _passage(record: Record, position: int) -> Passage:
    body = first_present(record, _TEXT)
    if body is None and not any(name in record for name in _TEXT):
        raise missing("text", _TEXT, record)
    title, text = as_text(record.get("title"), "title").strip(), as_text(body, "text")
    if '"' not in title[1:-1]:  # tables made from wiki-18 inherit the quotes around its titles
        title = unquoted(title)
    if body is record.get("contents"):  # wiki-18 and FlashRAG: the title, often in quotes, then a newline
        head, newline, rest = text.partition("\n")
        head = unquoted(head.strip())
        if newline and title in ("", head):
            title, text = head, rest
    return Passage(as_text(first_present(record, _ID), "id").strip() or str(position), title, text.strip())
