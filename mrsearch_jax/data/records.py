"""Reads any source as a stream of records, each with the place to name if it turns out to be bad."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from mrsearch_jax.data.fields import Located, field_name, with_field_names
from mrsearch_jax.data.files import ARROW_FILE, OLD_WORKBOOK, PARQUET, ZIP, open_content, text_blocks
from mrsearch_jax.data.json_records import JSON_START, json_records
from mrsearch_jax.data.layouts import Layout, Source, is_tfds
from mrsearch_jax.data.metadata import TableRow
from mrsearch_jax.data.table_records import sheet_as_csv, table_records
from mrsearch_jax.data.tfds_records import tfds_records
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import source_path

DATA_SUFFIX = re.compile(r"\.(?:jsonl?|ndjson|csv|tsv|parquet|arrow|xlsx)(?:\.(?:tar|tgz|gz|bz2|xz|zst|zip))*$", re.I)
SHARD_NUMBER = re.compile(r"(?:^|[-_.])\d+-of-\d+(?:-[0-9a-f]+)?$")
_ARROW_STREAM = b"\xff\xff\xff\xff"  # the first bytes of one


def read_records(source: Source, layout: Layout) -> Iterator[Located]:
    """Yields the source's records. One that holds others, as SQuAD's articles hold questions, is replaced by them."""

    @functools.lru_cache(maxsize=256)
    def may_hold_others(columns: tuple[str, ...]) -> bool:
        return bool(layout.within(set(map(field_name, columns))).names("records"))

    for place, record in _source_records(source, layout):
        inner = layout.get(with_field_names(record), "records") if may_hold_others(tuple(record)) else None
        if isinstance(inner, list) and all(isinstance(item, dict) for item in inner):
            yield from ((f"{place}, entry {number}", item) for number, item in enumerate(inner, 1))
        else:
            yield place, record


def _source_records(source: Source, layout: Layout) -> Iterator[Located]:
    if is_tfds(source):
        return tfds_records(str(source))
    path = source_path(source)
    files = _shards(path) if path.is_dir() else [path]
    return itertools.chain.from_iterable(_file_records(file, layout) for file in files)


def _file_records(path: Path, layout: Layout) -> Iterator[Located]:
    with open_content(path) as (head, stream):
        if head.startswith((PARQUET, ARROW_FILE, _ARROW_STREAM)):
            yield from _arrow_records(path, head, stream)
        elif head.startswith((ZIP, OLD_WORKBOOK)):
            yield from _table_rows(path, sheet_as_csv(path, stream, layout), layout)
        else:
            later_blocks = text_blocks(path, head, stream)
            first_block = next(later_blocks, "")
            blocks = itertools.chain([first_block], later_blocks)
            if JSON_START.match(first_block):
                yield from json_records(str(path), blocks, layout)
            else:
                yield from _table_rows(path, blocks, layout)


def _table_rows(path: Path, blocks: Iterator[str], layout: Layout) -> Iterable[Located]:
    return ((place, TableRow(record)) for place, record in table_records(str(path), blocks, layout))


def _arrow_records(path: Path, head: bytes, stream: BinaryIO) -> Iterator[Located]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    row = 0
    try:
        if head.startswith(PARQUET):
            batches = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False).iter_batches(1024)
        elif head.startswith(ARROW_FILE):
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        for batch in batches:
            batch.validate(full=True)
            for start in range(0, len(batch), 1024):
                for record in batch.slice(start, 1024).to_pylist():
                    row += 1
                    yield f"{path}, row {row}", record
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path}, row {row + 1}: the file is cut short or damaged ({error})") from None


def _shards(folder: Path) -> list[Path]:
    """Returns the files of the one data set in a folder, in order."""
    state = folder / "state.json"
    if state.exists():  # Hugging Face's save_to_disk writes this
        try:
            return [folder / entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{state}: not the list of files that save_to_disk writes") from None
    entries = sorted((entry for entry in folder.iterdir() if not entry.name.startswith(".")), key=natural_order)
    if (folder / "dataset_dict.json").exists():
        splits = [entry for entry in entries if entry.is_dir()]
        if len(splits) == 1:
            return _shards(splits[0])
        raise UserError(f"{folder}: name the folder of one split: {', '.join(split.name for split in splits)}")
    files = [entry for entry in entries if DATA_SUFFIX.search(entry.name) and entry.name != "dataset_info.json"]
    # An archive or a workbook often lies beside the files that were made from it.
    files = [file for file in files if file.suffix not in (".xlsx", ".zip", ".zst")] or files
    if not files:
        if (folder / "data").is_dir():  # a clone of a Hub repository
            return _shards(folder / "data")
        raise UserError(f"{folder}: the folder holds no data files")
    # Reading train and test as one set would spoil every score, so only numbered parts of one name are joined.
    if len({re.sub(r"\d+-of-\d+(?:-[0-9a-f]+)?|\d+", "0", file.name) for file in files}) > 1:
        raise UserError(f"{folder}: name one of its data sets: {', '.join(file.name for file in files[:10])}")
    total = re.search(r"\d-of-(\d+)", files[0].name)
    if total and int(total[1]) != len(files):
        raise UserError(f"{folder}: only {len(files)} of {int(total[1])} shards are there")
    return files


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """Returns a sort key that puts part 2 before part 10, in the same way on every machine."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)
