"""Against a real cluster of two nodes."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import running_cluster

from mrsearch_jax.data import read_questions
from mrsearch_jax.errors import UserError
from mrsearch_jax.rewards import normalize_answer
from mrsearch_jax.search import Hit, SearchError, SearchOptions, build_index, building, ensure_index

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_cluster(unavailable):
    with running_cluster(unavailable, nodes=2) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.restart()
    return shared_cluster


def ids(results):
    return [[hit.id for hit in hits] for hits in results]


def test_any_query_is_only_text(cluster, write_corpus, opened, awkward_queries):
    rows = [("z", "Zebra", 'It has "stripes".\nÜber'), ("c", "Cat", "Cats purr.")]
    assert build_index(write_corpus(rows), cluster.spec("text")) == 2
    retriever = opened(cluster.spec("text"))
    assert retriever.kind == "bm25"
    assert ids(retriever.search(awkward_queries, 3)) == [["z"]] * len(awkward_queries)
    assert retriever.search(["", '"', "*", "the", "stamp"], 3) == [[]] * 5
    [[hit]] = retriever.search(["striped"], 3)
    assert hit == Hit(*rows[0], hit.score) and hit.score > 0


def test_other_scripts_and_names_without_accents(cluster, check_languages):
    check_languages(cluster.spec("languages"))


def test_ties_at_the_boundary_break_by_id(cluster, write_corpus, opened):
    build_index(write_corpus([(f"{i:03}", "", "same words") for i in reversed(range(300))]), cluster.spec("ties"))
    assert ids(opened(cluster.spec("ties")).search(["same words"], 3)) == [["000", "001", "002"]]


def test_a_resumed_index_of_three_shards_equals_a_whole_one(
    cluster, write_corpus, opened, random_texts, commit_every, interrupted_after, monkeypatch, capsys
):
    corpus, spec = write_corpus(random_texts(1000, 12)), cluster.spec("resumed")
    build_index(corpus, cluster.spec("whole"))
    commit_every(200)
    with interrupted_after(450):
        build_index(corpus, spec, SearchOptions(shards=3))
    monkeypatch.setattr(building, "COMMIT_SECONDS", 1e6)
    with interrupted_after(850):  # leaves passages that no stamp counts
        build_index(corpus, spec, SearchOptions(concurrency=1))
    with pytest.raises(SearchError, match="half built"):
        opened(spec)
    assert build_index(corpus, spec) == 1000
    assert "after 400 passages" in capsys.readouterr().err
    queries = random_texts(100, 7, seed=1)
    assert opened(spec).search(queries, 3) == opened(cluster.spec("whole")).search(queries, 3)


def test_left_overs_of_another_corpus_are_noticed(cluster, write_corpus, opened, interrupted_after, monkeypatch):
    monkeypatch.setattr(building, "CHUNK_PASSAGES", 2)
    with interrupted_after(5):
        build_index(write_corpus(["old"] * 6), cluster.spec("mixed"), SearchOptions(concurrency=1))
    with pytest.raises(UserError, match="different corpus"):
        build_index(write_corpus(["new"] * 6), cluster.spec("mixed"))
    with pytest.raises(SearchError, match="half built"):
        opened(cluster.spec("mixed"))


def test_is_replaced_only_when_asked_and_a_reader_notices(cluster, write_corpus, opened):
    spec = cluster.spec("replaced")
    with pytest.raises(SearchError, match="there is no index"):
        opened(spec)
    ensure_index(write_corpus(["old"]), spec)
    reader = opened(spec)
    with pytest.raises(UserError, match="different corpus"):
        ensure_index(write_corpus(["new"]), spec)
    assert ids(reader.search(["old"], 3)) == [["0"]]
    build_index(write_corpus(["new"]), spec, overwrite=True)
    assert ids(opened(spec).search(["old", "new"], 3)) == [[], ["0"]]
    with pytest.raises(SearchError, match="replaced by a different index"):
        reader.search(["new"], 3)


def test_never_touches_an_index_of_someone_else(cluster, write_corpus):
    cluster.request("PUT", "/orders/_doc/1?refresh=true", {"item": "tea"})
    for overwrite in (False, True):
        with pytest.raises(UserError, match="not an index that mrsearch built"):
            build_index(write_corpus(["text"]), cluster.spec("orders"), overwrite=overwrite)
    assert cluster.request("GET", "/orders/_count")["count"] == 1


def test_builders_may_run_at_once(cluster, write_corpus, opened, commit_every):
    commit_every(20)
    corpus = write_corpus([f"word{i}" for i in range(100)])
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(build_index, [corpus] * 2, [cluster.spec("raced")] * 2)) == [100, 100]
    assert ids(opened(cluster.spec("raced")).search(["word7", "word99"], 3)) == [["7"], ["99"]]


def test_indexing_holds_no_more_of_a_larger_corpus(cluster, write_corpus, monkeypatch):
    monkeypatch.setattr(building, "CHUNK_PASSAGES", 50)
    peaks = []
    for size in (800, 3200):
        corpus = write_corpus(["." * 5000] * size)
        tracemalloc.start()
        build_index(corpus, cluster.spec(f"flat-{size}"), SearchOptions(concurrency=2))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.25 * peaks[0]


def test_recall_on_real_questions_matches_the_embedded_index(cluster, real_data, opened, tmp_path):
    questions = list(read_questions(real_data / "test" / "nq.jsonl"))
    recalls = []
    for spec in (cluster.spec("wiki"), str(tmp_path / "wiki")):
        build_index(str(real_data / "corpus.jsonl"), spec)
        found = 0
        for question, hits in zip(questions, opened(spec).search([q.question for q in questions], 3), strict=True):
            texts = [f" {normalize_answer(f'{hit.title} {hit.text}')} " for hit in hits]
            found += any(f" {normalize_answer(gold)} " in text for gold in question.golden_answers for text in texts)
        recalls.append(found / len(questions))
    assert min(recalls) >= 0.81 and abs(recalls[0] - recalls[1]) <= 0.02


def test_losing_the_master_changes_nothing_and_losing_both_is_one_error(cluster, write_corpus, opened, random_texts):
    spec, queries = cluster.spec("faults"), random_texts(100, 5, seed=1)
    build_index(write_corpus(random_texts(500, 10)), spec, SearchOptions(shards=2))
    cluster.restart()  # waits for the replicas
    retriever, impatient = opened(spec, cache_size=0, batch_size=4), opened(spec, patience=0.2)
    expected = retriever.search(queries, 3)
    master = cluster.request("GET", "/_cat/cluster_manager?format=json")[0]["node"]
    with ThreadPoolExecutor(1) as pool:
        searches = [pool.submit(retriever.search, queries, 3) for _ in range(4)]
        searches[0].result()
        cluster.kill(int(master.removeprefix("node")))
    assert [search.result() for search in searches] == [expected] * 4
    assert opened(spec).search(queries, 3) == expected  # a run can even start
    cluster.kill()
    with pytest.raises(SearchError, match="is unavailable; gave up after"):
        impatient.search(queries, 3)
