import gzip
import json
import math
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
from pathlib import Path

import pytest

from mrsearch_jax.errors import UserError
from mrsearch_jax.search import Hit, SearchError, SearchOptions, build_index, building, ensure_index
from mrsearch_jax.search.folder import NEXT_STAMP, STAMP

ANIMALS = [("z", "Zebra", "Zebras have stripes."), ("c", 'The "Cat"', "Cats purr.\nÜber."), ("d", "Dog", "Barks")]


@pytest.fixture
def index(tmp_path):
    return str(tmp_path / "index")


def ids(results):
    return [[hit.id for hit in hits] for hits in results]


def test_finds_stemmed_words_in_title_or_text(write_corpus, index, opened):
    assert build_index(write_corpus(ANIMALS), index) == 3
    retriever = opened(index)
    assert retriever.kind == "bm25"
    assert ids(retriever.search(["STRIPED", "dogs", "giraffe"], 3)) == [["z"], ["d"], []]
    [[hit]] = retriever.search(["über"], 3)
    assert hit == Hit(*ANIMALS[1], hit.score)


def test_score_is_bm25(write_corpus, index, opened):
    build_index(write_corpus(["red red fox", "blue fox", "green frog leg"]), index)

    def term(frequency, documents):
        saturation = frequency * 2.2 / (frequency + 1.2 * (0.25 + 0.75 * 3 / (8 / 3)))
        return math.log(1 + (3 - documents + 0.5) / (documents + 0.5)) * saturation

    results = opened(index).search(["red", "red fox", "red fox absent", "red absent missing"], 1)
    assert [hit.score for [hit] in results] == pytest.approx([term(2, 1), *[term(2, 1) + term(1, 2)] * 2, term(2, 1)])


def test_any_query_is_only_text(write_corpus, index, opened, awkward_queries):
    build_index(write_corpus(ANIMALS), index)
    assert ids(opened(index).search(awkward_queries, 3)) == [["z"]] * len(awkward_queries)
    assert opened(index).search(["", " \n", '"', "*", "the"], 3) == [[]] * 5


@pytest.mark.parametrize(("count", "prefix"), [(50, ""), (700, ""), (700, "passage-é"), (700, "x" * 30)])
def test_ties_at_the_boundary_break_by_id(count, prefix, write_corpus, index, opened):
    build_index(write_corpus([(f"{prefix}{i}", "", "same old words") for i in reversed(range(count))]), index)
    assert ids(opened(index).search(["same", "same old words"], 3)) == [[prefix + i for i in ("0", "1", "10")]] * 2


def test_results_do_not_depend_on_layout(write_corpus, tmp_path, opened, random_texts, commit_every):
    rows = [(str(i), "", text) for i, text in enumerate(random_texts(3000, 12))]
    build_index(write_corpus(rows), str(tmp_path / "whole"))
    commit_every(400)
    build_index(write_corpus(rows[::-1]), str(tmp_path / "pieces"))
    queries = random_texts(300, 7, seed=1)
    assert opened(tmp_path / "whole").search(queries, 3) == opened(tmp_path / "pieces").search(queries, 3)


@pytest.mark.parametrize("died_between_commit_and_stamp", [False, True])
def test_resumes_and_is_not_served_until_then(
    died_between_commit_and_stamp, write_corpus, index, opened, random_texts, commit_every, interrupted_after, capsys
):
    corpus, queries = write_corpus(random_texts(100, 8)), random_texts(30, 4, seed=1)
    build_index(corpus, index + "-whole")
    commit_every(20)
    with interrupted_after(30):
        build_index(corpus, index)
    earlier_stamp = Path(index, STAMP).read_bytes()
    with interrupted_after(70):
        build_index(corpus, index)
    if died_between_commit_and_stamp:
        Path(index, STAMP).replace(Path(index, NEXT_STAMP))
        Path(index, STAMP).write_bytes(earlier_stamp)
    with pytest.raises(SearchError, match="half built"):
        opened(index)
    with pytest.raises(UserError, match="different corpus"):
        build_index(write_corpus(random_texts(100, 8, seed=2), "other.jsonl"), index)
    assert build_index(corpus, index) == 100
    assert "after 60 passages" in capsys.readouterr().err.splitlines()[-2]
    assert opened(index).search(queries, 5) == opened(index + "-whole").search(queries, 5)


def test_a_corpus_is_known_by_its_content(write_corpus, index, tmp_path, opened):
    corpus = write_corpus(ANIMALS)
    ensure_index(corpus, index)
    written = Path(index, STAMP).stat().st_mtime_ns
    (tmp_path / "moved.gz").write_bytes(gzip.compress(Path(corpus).read_bytes()))
    ensure_index(str(tmp_path / "moved.gz"), index)
    for other in (ANIMALS[:2], [*ANIMALS, ("e", "Eel", "Swims")], [*ANIMALS[:2], ("d", "Dog", "Bites")]):
        with pytest.raises(UserError, match="different corpus"):
            ensure_index(write_corpus(other), index)
    assert Path(index, STAMP).stat().st_mtime_ns == written
    build_index(corpus, index, overwrite=True)
    assert ids(opened(index).search(["bites", "barks"], 3)) == [["d"], []]


def test_a_bad_corpus_or_option_costs_no_index(write_corpus, index, opened, commit_every):
    build_index(write_corpus(ANIMALS), index)
    commit_every(1)
    with pytest.raises(UserError, match="id of passage 3 is over 1000"):
        build_index(write_corpus(["one", "two", ("x" * 1001, "", "three")]), index, overwrite=True)
    with pytest.raises(UserError, match="is BM25"):
        ensure_index(write_corpus(ANIMALS), index, SearchOptions(encoder="some/model"))
    assert ids(opened(index).search(["zebra"], 3)) == [["z"]]


def test_never_touches_a_folder_of_other_files(write_corpus, tmp_path):
    corpus = write_corpus(ANIMALS)
    for spec, message in ((tmp_path, "not an mrsearch index"), (corpus, "not a whole FAISS index")):
        with pytest.raises(UserError, match=message):
            build_index(corpus, str(spec), overwrite=True)
    assert list(tmp_path.iterdir()) == [Path(corpus)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / STAMP).write_text('{"format": 99}'), "has format 99"),
        (lambda folder: (folder / STAMP).write_text("{"), "damaged"),
        (lambda folder: (folder / "data" / "meta.json").unlink(), "damaged"),
        (shutil.rmtree, "there is no index"),
    ],
)
def test_an_unusable_index_is_named_and_can_be_rebuilt(damage, message, write_corpus, index, opened):
    build_index(write_corpus(ANIMALS), index)
    damage(Path(index))
    with pytest.raises(SearchError, match=message):
        opened(index)
    assert build_index(write_corpus(ANIMALS), index, overwrite=True) == 3


def test_of_processes_that_ensure_at_once_one_builds(write_corpus, index, opened, random_texts):
    program = "import sys; from mrsearch_jax.search import ensure_index; ensure_index(*sys.argv[1:])"
    command = [sys.executable, "-c", program, write_corpus(["needle", *random_texts(5000, 8)]), index]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    messages = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0, 0], messages
    assert messages.count("Indexed 5,001") == 1
    assert ids(opened(index).search(["needle"], 3)) == [["0"]]


def test_indexes_a_gzipped_tar_named_jsonl_gz(tmp_path, index, opened):
    rows = [{"id": "0", "contents": '"Zebra"\nStripes.'}, {"id": "1", "contents": '"Cat"\nPurrs.'}]
    (tmp_path / "dump").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with tarfile.open(tmp_path / "wiki-18.jsonl.gz", "w:gz") as archive:
        archive.add(tmp_path / "dump", "data00/wiki_dump.jsonl")
    assert build_index(str(tmp_path / "wiki-18.jsonl.gz"), index) == 2
    [[hit]] = opened(index).search(["purrs"], 3)
    assert (hit.id, hit.title, hit.text) == ("1", "Cat", "Purrs.")


def test_indexing_holds_no_more_of_a_larger_corpus(write_corpus, index, monkeypatch):
    """Python's share. tantivy's is a fixed budget, and benchmarks/search_scale.py measures both."""
    monkeypatch.setattr(building, "CHUNK_PASSAGES", 100)
    peaks = []
    for size in (4000, 16_000):
        corpus = write_corpus(["word " * 200] * size)
        tracemalloc.start()
        build_index(corpus, f"{index}{size}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.25 * peaks[0]
