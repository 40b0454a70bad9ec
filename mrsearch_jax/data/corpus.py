"""Passages from wiki-18, DPR, BEIR and the like, or cut from a folder of documents."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mrsearch_jax.data.documents import DOCUMENT_SUFFIXES, document_passages
from mrsearch_jax.data.fields import BadRecord, Record, as_text, warn, with_field_names
from mrsearch_jax.data.layouts import PASSAGES, Layout, Source, is_tfds
from mrsearch_jax.data.records import DATA_SUFFIX, natural_order, read_records
from mrsearch_jax.data.table_records import NoHeader
from mrsearch_jax.data.types import Passage
from mrsearch_jax.data.wiki18 import title_and_text, unquoted
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import bucket_errors, source_path

# In prose, a line that says "Contents" is no header.
_TABLE_IN_TEXT_FILE = replace(PASSAGES, required=("text", "id title"), unheaded=())


def read_corpus(source: Source) -> Iterator[Passage]:
    """Streams passages in the source's order. None is dropped, since row k of a dense index is passage k."""
    place, layout = PASSAGES.of(source)
    has_text = False
    with bucket_errors(place):
        for passage in _record_passages(place, layout) if is_tfds(place) else _passages(source_path(place), layout):
            has_text = has_text or bool(passage.text)
            yield passage
    if not has_text:
        raise UserError(f"{place}: there are no passages with text in it")


def _passages(path: Path, layout: Layout) -> Iterator[Passage]:
    if path.is_dir():
        yield from _folder_passages(path, layout)
    elif layout.named or path.suffix.lower() not in DOCUMENT_SUFFIXES:
        yield from _record_passages(path, layout)
    else:
        try:  # a .txt file is prose, or a spreadsheet's "Unicode text"
            is_txt = path.suffix.lower() == ".txt"
            yield from _record_passages(path, _TABLE_IN_TEXT_FILE) if is_txt else document_passages(path, path.name)
        except NoHeader:
            yield from document_passages(path, path.name)


def _folder_passages(folder: Path, layout: Layout) -> Iterator[Passage]:
    for name in ("corpus.jsonl", "corpus.jsonl.gz"):  # BEIR keeps queries and judgements beside it
        if (folder / name).exists():
            return _record_passages(folder / name, layout)
    files = list(_walk(folder, frozenset()))
    documents = [file for file in files if file.suffix.lower() in DOCUMENT_SUFFIXES]
    others = [file for file in files if file.suffix.lower() not in DOCUMENT_SUFFIXES]
    only_notes = all(file.stem.lower() in ("readme", "license") for file in documents)
    if only_notes and any(DATA_SUFFIX.search(file.name) for file in others):
        return _record_passages(folder, layout)
    if others:
        warn(f"{folder}: skipped {len(others)} files that are not .txt or .md, such as {others[0].name}")
    return (passage for file in documents for passage in document_passages(file, str(file.relative_to(folder))))


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve() if isinstance(folder, Path) else folder
    for entry in sorted(folder.iterdir(), key=natural_order) if real not in above else []:  # a link back to a parent
        if not entry.name.startswith("."):
            yield from _walk(entry, above | {real}) if entry.is_dir() else [entry]


def _record_passages(source: Source, layout: Layout) -> Iterator[Passage]:
    for position, (place, record) in enumerate(read_records(source, layout)):
        try:
            yield _passage(with_field_names(record), layout, position)
        except BadRecord as error:
            raise UserError(f"{place}: {error}") from None


def _passage(record: Record, layout: Layout, position: int) -> Passage:
    if (body := layout.get(record, "text")) is None and not layout.is_among("text", record):
        raise layout.missing("text", record)
    title = as_text(layout.get(record, "title"), "title").strip()
    if '"' not in title[1:-1]:  # tables made from wiki-18 inherit the quotes around its titles
        title = unquoted(title)
    text = "\n".join(as_text(part, "text").strip() for part in body) if type(body) is list else as_text(body, "text")
    if body is record.get("contents"):  # wiki-18 and FlashRAG
        title, text = title_and_text(text, title)
    return Passage(as_text(layout.get(record, "id"), "id").strip() or str(position), title, text.strip())
