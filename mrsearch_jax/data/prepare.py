"""Turns the paper's training and test questions into TFDS datasets."""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mrsearch_jax.data.questions import questions_from, read_questions
from mrsearch_jax.data.records import DATA_SUFFIX
from mrsearch_jax.data.tfds_records import FEATURES_FILE, default_data_dir, import_tfds, split_records
from mrsearch_jax.data.types import Question
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.hub import download_data
from mrsearch_jax.runtime.paths import bucket_errors, source_path, write_atomically

FORMAT_VERSION = "1.0.0"
_FLASHRAG = "RUC-NLPIR/FlashRAG_datasets"
_ASEARCHER = "aidenjhwu/ASearcher_en_no-math_Qwen3-8B-reject-sample"
_ASEARCHER_POOL = "ASearcher_en_nomath_rejectsample.json"
# The paper evaluates on `dev` where the test answers are not public.
_TEST_SPLITS = dict.fromkeys(("nq", "triviaqa", "popqa"), "test")
_TEST_SPLITS |= dict.fromkeys(("hotpotqa", "2wikimultihopqa", "musique"), "dev") | {"bamboogle": "test"}
DATASETS = ("nq_hotpotqa", *_TEST_SPLITS, "asearcher")

Splits = dict[str, list[Question]]


def prepare(names: Sequence[str], origin: str | None, data_dir: str | None) -> Iterator[tuple[str, int]]:
    """Yields each split's source and size once it is stored. Without `origin`, files come from the Hub."""
    if unknown := [name for name in names if name not in DATASETS]:
        raise UserError(f"unknown data set {unknown[0]!r}: choose from {', '.join(DATASETS)}")
    folder = None if origin is None else source_path(origin)
    root = source_path(default_data_dir() if data_dir is None else data_dir)
    with bucket_errors(folder or "the Hub"):
        datasets = {f"mrsearch_{name}": _gather(name, folder) for name in names or DATASETS}
    with bucket_errors(root):
        # Every input is read and every clash found before the first write.
        stored = {name for name, splits in datasets.items() if _is_stored(root / name / FORMAT_VERSION, splits)}
        for name, splits in datasets.items():
            if name not in stored:
                _store(name, splits, root / name / FORMAT_VERSION)
            for split, questions in splits.items():
                yield f"tfds:{name}:{split}", len(questions)


def _gather(name: str, folder: Path | None) -> Splits:
    if name == "nq_hotpotqa":  # the two number their questions alike
        parts = {part: read_questions(_file(part, "train", folder)) for part in ("nq", "hotpotqa")}
        return {"train": [replace(q, id=f"{part}/{q.id}") for part, questions in parts.items() for q in questions]}
    if name != "asearcher":
        return {"test": read_questions(_file(name, _TEST_SPLITS[name], folder))}
    if folder is None or (folder / _ASEARCHER_POOL).exists():
        pool = folder / _ASEARCHER_POOL if folder else download_data(_ASEARCHER, _ASEARCHER_POOL)
        return _split_pool(read_questions(pool))
    train = _find(folder, name, "train")
    return ({"train": read_questions(train)} if train else {}) | {"test": read_questions(_file(name, "test", folder))}


def _split_pool(pool: list[Question]) -> Splits:
    """The split of `datasets.Dataset.train_test_split(test_size=0.1, seed=42)`, which the paper's code uses."""
    import numpy as np

    if len(pool) < 2:
        raise UserError(f"{_ASEARCHER_POOL}: one question cannot be split into train and test")
    shuffled = [pool[index] for index in np.random.default_rng(42).permutation(len(pool))]
    test_size = math.ceil(0.1 * len(pool))
    return {"train": shuffled[test_size:], "test": shuffled[:test_size]}


def _file(name: str, split: str, folder: Path | None) -> Path:
    if folder is None:
        return download_data(_FLASHRAG, f"{name}/{split}.jsonl")
    if path := _find(folder, name, split):
        return path
    other = f"{'train' if split == 'train' else 'test'}/{name}.jsonl"
    raise UserError(f"{folder}: found neither {name}/{split}.jsonl nor {other}; name only the data sets that you have")


def _find(folder: Path, name: str, split: str) -> Path | None:
    """NAME/SPLIT as on the Hub, or SPLIT/NAME, in any format that we read."""
    names = (name, "2wiki") if name == "2wikimultihopqa" else (name,)
    splits = (split, "test") if split == "dev" else (split,)
    places = [place for s in splits for n in names for place in ((folder / n, s), (folder / s, n))]
    files = ((path, stem) for parent, stem in places if parent.is_dir() for path in sorted(parent.iterdir(), key=str))
    return next((path for path, stem in files if DATA_SUFFIX.sub("", path.name) == stem), None)


def _is_stored(target: Path, splits: Splits) -> bool:
    if not (target / FEATURES_FILE).exists():
        return False
    stored = import_tfds().builder_from_directory(os.fspath(target)).info.splits
    if set(stored) != set(splits) or any(
        questions_from(split_records(str(target), target, split)) != questions for split, questions in splits.items()
    ):
        raise UserError(f"{target} holds other questions already: delete it, or choose another --out")
    return True


def _store(name: str, splits: Splits, target: Path) -> None:
    # TFDS's writers cannot reach a bucket without TensorFlow, so the dataset is built here and copied.
    with tempfile.TemporaryDirectory() as scratch:
        _build(name, splits, built := Path(scratch))
        target.mkdir(parents=True, exist_ok=True)
        for file in built.iterdir():
            if file.name != FEATURES_FILE:
                (target / file.name).write_bytes(file.read_bytes())
        # Last and atomically, so that an interrupted copy is never read and the next run redoes it.
        write_atomically(target / FEATURES_FILE, (built / FEATURES_FILE).read_bytes())


def _build(name: str, splits: Splits, folder: Path) -> None:
    """TFDS encodes and describes the examples. We write the shards, as its Parquet writer (4.9.10) drops rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    tfds = import_tfds()
    text = tfds.features.Text
    features = {"id": text(), "question": text(), "golden_answers": tfds.features.Sequence(text())}
    info = tfds.core.DatasetInfo(
        builder=tfds.core.DatasetIdentity(name, tfds.core.Version(FORMAT_VERSION), str(folder), __name__),
        description="Questions for MR-Search, written by `mrsearch data prepare`.",
        features=tfds.features.FeaturesDict(features),
        disable_shuffling=True,
    )
    info.set_file_format("parquet")
    split_infos = []
    for split, questions in splits.items():
        rows = ({"id": q.id, "question": q.question, "golden_answers": list(q.golden_answers)} for q in questions)
        examples = [info.features.serialize_example(row) for row in rows]
        pq.write_table(pa.table({"data": examples}), folder / f"{name}-{split}.parquet-00000-of-00001")
        split_infos.append(tfds.core.SplitInfo(split, [len(examples)], num_bytes=sum(map(len, examples))))
    info.set_splits(tfds.core.SplitDict(split_infos))
    info.write_to_directory(folder)
