"""BM25 beyond plain English, and indexes that were stored before it."""

import shutil
from pathlib import Path

import pytest

from mrsearch_jax.search import build_index, building, ensure_index
from mrsearch_jax.search.store import Stamp

STORED = Path(__file__).parents[1] / "stored" / "indexes"
QUERIES = ["Maréchal", "布林桥是一座用花岗岩建成的三孔桥", "Marechal", "花岗岩"]
FOUND = {1: [["accents"], ["chinese"], [], []], 2: [["accents"], ["chinese"]] * 2}


def ids(retriever):
    return [[hit.id for hit in hits] for hits in retriever.search(QUERIES, 3)]


def test_other_scripts_and_names_without_accents(check_languages, tmp_path):
    check_languages(str(tmp_path / "index"))


@pytest.mark.parametrize("version", FOUND)
def test_a_stored_index_keeps_the_analyser_that_built_it(version, tmp_path, opened):
    index = shutil.copytree(STORED / f"format-{version}", tmp_path / "index")
    ensure_index(str(STORED / "corpus.jsonl"), str(index))
    assert ids(opened(index)) == FOUND[version]


def test_a_half_built_index_is_finished_in_its_own_format(
    tmp_path, opened, commit_every, interrupted_after, monkeypatch
):
    arguments = (str(STORED / "corpus.jsonl"), str(tmp_path / "index"))
    commit_every(1)
    with monkeypatch.context() as patch, interrupted_after(1):
        patch.setattr(building, "Stamp", lambda: Stamp(format=1))
        build_index(*arguments)
    build_index(*arguments)
    assert ids(opened(tmp_path / "index")) == FOUND[1]
