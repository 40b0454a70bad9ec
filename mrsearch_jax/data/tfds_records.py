"""Reads `tfds:NAME:SPLIT` without TensorFlow, from the TFDS data directory alone."""

import itertools
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mrsearch_jax.data.fields import Located
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import source_path

FEATURES_FILE = "features.json"  # TFDS, like this module, takes a version to exist once it has this file
_VERSION = r"\d+\.\d+\.\d+"
_SOURCE = re.compile(rf"tfds:(?P<name>\w+(?:/\w[\w.-]*)?)(?::(?P<version>{_VERSION}))?:(?P<split>[A-Za-z].*)")


def import_tfds() -> Any:
    """TFDS, with its look-ups in Google's public bucket off: they stall on machines without credentials."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    return tfds


def default_data_dir() -> str:
    return os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"


def tfds_records(source: str) -> Iterator[Located]:
    spec = _SOURCE.fullmatch(source)
    if not spec:
        raise UserError(f"{source}: write tfds:NAME:SPLIT, as in tfds:mrsearch_nq:test")
    # Not `tfds.builder`, which goes online for a name that it does not find.
    dataset = source_path(default_data_dir()) / spec["name"]
    entries = [entry for entry in dataset.iterdir() if not entry.name.startswith(".")] if dataset.is_dir() else []
    wanted = re.escape(spec["version"]) if spec["version"] else _VERSION
    versions = [entry for entry in entries if re.fullmatch(wanted, entry.name) and (entry / FEATURES_FILE).exists()]
    if not versions:
        found = f" (it holds {', '.join(sorted(entry.name for entry in entries))})" if entries else ""
        raise UserError(f"{source}: not prepared in {dataset}{found}: run `mrsearch data prepare` or set TFDS_DATA_DIR")
    newest = max(versions, key=lambda entry: [int(part) for part in entry.name.split(".")])
    yield from split_records(source, newest, spec["split"])


def split_records(source: str, version_dir: Path, split: str) -> Iterator[Located]:
    """The examples of a split or slice, in stored order."""
    row = 0
    try:
        info = import_tfds().builder_from_directory(os.fspath(version_dir)).info
        if re.split(r"[\[+]", split)[0] not in (*info.splits, "all"):
            raise UserError(f"{source}: no such split; there are: {', '.join(info.splits)}")
        for part in info.splits[split].file_instructions:
            end = row + part.take
            for example in itertools.islice(_serialized(part.filename), part.skip, part.skip + part.take):
                yield f"{source}, row {row + 1}", _plain(info.features.deserialize_example_np(example))
                row += 1
            if row != end:
                raise EOFError(f"{part.filename} is cut short")
    except UserError:
        raise
    except Exception as error:  # TFDS and the formats under it share no error type
        raise UserError(f"{source}, row {row + 1}: cannot read {version_dir}: {error}") from error


def _serialized(filename: str) -> Iterator[bytes]:
    """TFDS's own sources need TensorFlow for TFRecord, and for Parquet load everything and ignore slices."""
    path = source_path(filename)
    if ".array_record" in path.name:
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        with ArrayRecordDataSource([filename]) as records:
            yield from (records[index] for index in range(len(records)))
        return
    with path.open("rb") as file:
        if ".parquet" in path.name:
            import pyarrow.parquet as pq

            for batch in pq.ParquetFile(file).iter_batches(1024):
                yield from batch.column(0).to_pylist()
        elif ".tfrecord" in path.name:
            while header := file.read(12):  # length and its checksum; the data's checksum follows the data
                length = struct.unpack("<QI", header)[0]
                example = file.read(length + 4)
                if len(example) != length + 4:
                    return
                yield example[:length]
        else:
            raise ValueError("only Parquet, ArrayRecord and TFRecord can be read")


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
