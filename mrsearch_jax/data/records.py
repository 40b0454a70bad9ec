"""Any source as a stream of records, each with the place to name if it turns out to be bad."""

import io
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mrsearch_jax.data.fields import Located, Schema
from mrsearch_jax.data.files import open_content, source_path, text_blocks
from mrsearch_jax.data.json_records import json_records
from mrsearch_jax.data.table_records import table_records
from mrsearch_jax.data.tfds_records import tfds_records
from mrsearch_jax.errors import UserError

Source = str | os.PathLike[str]

DATA_SUFFIX = re.compile(r"\.(?:jsonl?|ndjson|csv|tsv|parquet|arrow)(?:\.(?:tar|tgz|gz|bz2|xz))*$", re.IGNORECASE)
SHARD_NUMBER = re.compile(r"(?:^|[-_.])\d+-of-\d+(?:-[0-9a-f]+)?$")
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"


def is_tfds(source: Source) -> bool:
    return os.fspath(source).startswith("tfds:")


def read_records(source: Source, schema: Schema) -> Iterator[Located]:
    if is_tfds(source):
        yield from tfds_records(os.fspath(source))
        return
    path = source_path(source)
    for file in _shards(path) if path.is_dir() else [path]:
        yield from _file_records(file, schema)


def _file_records(path: Path, schema: Schema) -> Iterator[Located]:
    with open_content(path) as (head, stream):
        if head.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
            yield from _arrow_records(path, head, stream)
            return
        blocks = text_blocks(path, head, stream)
        first = next(blocks, "")
        blocks = itertools.chain([first], blocks)
        if re.match(r'[\s\ufeff]*(?:\{|\[\s*(?:[\[\]{"]|$)|$)', first):  # not a title such as "[draft]"
            yield from json_records(str(path), blocks, schema)
        else:
            yield from table_records(str(path), blocks, schema)


def _arrow_records(path: Path, head: bytes, stream: BinaryIO) -> Iterator[Located]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    row = 0
    try:
        with stream if head.startswith(_ARROW_STREAM) else _seekable(path, head, stream) as file:
            if head.startswith(_PARQUET):
                batches = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(1024)
            elif head.startswith(_ARROW_FILE):
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            for batch in batches:
                batch.validate(full=True)
                for start in range(0, len(batch), 1024):
                    for record in batch.slice(start, 1024).to_pylist():
                        row += 1
                        yield f"{path}, row {row}", record
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path}, row {row + 1}: the file is cut short or damaged ({error})") from None


def _seekable(path: Path, head: bytes, stream: BinaryIO) -> BinaryIO:
    """These formats keep their index at the end, so one that comes compressed or piped is held in memory."""
    if isinstance(path, Path) and not path.is_file():
        return io.BytesIO(stream.read())
    file = path.open("rb")
    if file.read(len(head)) == head:
        return file
    file.close()
    return io.BytesIO(stream.read())


def _shards(folder: Path) -> list[Path]:
    """The files of the one data set in a folder, in order."""
    if (state := folder / "state.json").exists():  # Hugging Face's save_to_disk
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
    if not files:
        if (folder / "data").is_dir():  # a clone of a Hub repository
            return _shards(folder / "data")
        raise UserError(f"{folder}: the folder holds no data files")
    # Reading train and test as one set would spoil every score, so only numbered parts of one name are joined.
    if len({re.sub(r"\d+-of-\d+(?:-[0-9a-f]+)?|\d+", "0", file.name) for file in files}) > 1:
        raise UserError(f"{folder}: name one of its data sets: {', '.join(file.name for file in files[:10])}")
    if (total := re.search(r"\d-of-(\d+)", files[0].name)) and int(total[1]) != len(files):
        raise UserError(f"{folder}: only {len(files)} of {int(total[1])} shards are there")
    return files


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """Puts part 2 before part 10, the same way on every machine."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)
