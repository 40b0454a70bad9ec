"""What all back ends share: specs, options, the cache."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mrsearch_jax.errors import UserError
from mrsearch_jax.search import Hit, SearchError, SearchOptions, check_spec
from mrsearch_jax.search.retriever import CachedRetriever
from mrsearch_jax.search.spec import parse_spec


class Echo:
    kind, contents = "bm25", ""

    def __init__(self, before=lambda: None):
        self.batches, self.before = [], before

    def search(self, queries, top_k):
        self.batches.append(list(queries))
        self.before()
        return [[Hit(query, "", "", 1.0)] * top_k for query in queries]


def test_duplicates_are_merged_and_batched():
    retriever = CachedRetriever(echo := Echo(), SearchOptions(batch_size=2))
    results = retriever.search(["a", "b  b", " a\n", "", "c", "b b"], 1)
    assert [[hit.id for hit in hits] for hits in results] == [["a"], ["b b"], ["a"], [], ["c"], ["b b"]]
    assert sorted(echo.batches) == [["a", "b b"], ["c"]]


def test_cache_keeps_the_most_recently_used():
    retriever = CachedRetriever(echo := Echo(), SearchOptions(cache_size=2))
    for query in "abacab":
        retriever.search([query], 1)[0].clear()  # a caller's changes do not reach the cache
    assert echo.batches == [["a"], ["b"], ["c"], ["b"]]
    assert [len(retriever.search(["b"], top_k)[0]) for top_k in (1, 2)] == [1, 2]


def test_batches_go_out_together_and_threads_share_one_in_flight():
    entered, release = threading.Semaphore(0), threading.Event()
    echo = Echo(lambda: (entered.release(), release.wait(60)))
    retriever = CachedRetriever(echo, SearchOptions(cache_size=0))
    with ThreadPoolExecutor() as pool:
        calls = []
        for queries in (["a"], ["a", "b"]):
            calls.append(pool.submit(retriever.search, queries, 1))
            assert entered.acquire(timeout=60)
        release.set()
    assert echo.batches == [["a"], ["b"]]
    assert [hit.id for [hit] in calls[1].result()] == ["a", "b"]


def test_searches_that_wait_for_a_connection_go_out_as_one():
    entered, release = threading.Event(), threading.Event()
    echo = Echo(lambda: (entered.set(), release.wait(60)))
    retriever = CachedRetriever(echo, SearchOptions(batch_size=3, concurrency=1))
    with ThreadPoolExecutor(6) as pool:
        calls = []
        for query, top_k in zip("abcdef", (1, 1, 2, 1, 1, 1), strict=True):
            calls.append(pool.submit(retriever.search, [query], top_k))
            while not (entered.wait(60) and len(retriever._in_flight) == len(calls)):
                release.wait(0.001)
        release.set()
    assert echo.batches == [["a"], ["b", "d", "e"], ["c"], ["f"]]
    assert ["".join(hit.id for hit in call.result()[0]) for call in calls] == ["a", "b", "cc", "d", "e", "f"]


def test_an_outage_is_waited_out_once_and_not_remembered():
    def fail():
        raise SearchError("down")

    retriever = CachedRetriever(echo := Echo(fail), SearchOptions(batch_size=1, concurrency=1))
    retriever._pool.submit((queued := threading.Event()).wait, 60)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(retriever.search, list("abcd"), 1)
        while len(retriever._in_flight) < 4:
            queued.wait(0.001)
        retriever._pool.submit((drained := threading.Event()).set)
        queued.set()
    with pytest.raises(SearchError, match="down"):
        call.result()
    assert drained.wait(60) and echo.batches == [["a"]]
    echo.before = lambda: None
    assert [hit.id for [hit] in retriever.search(list("abcd"), 1)] == list("abcd")


@pytest.mark.parametrize("top_k", [0, -1, 1001])
def test_top_k_has_limits(top_k):
    with pytest.raises(UserError, match="from 1 to 1000"):
        CachedRetriever(Echo(), SearchOptions()).search(["a"], top_k)


@pytest.mark.parametrize(
    "bad", [{"timeout": 0}, {"patience": float("nan")}, {"batch_size": 0}, {"cache_size": -1}, {"remote_kind": "e5"}]
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(UserError, match=next(iter(bad))):
        SearchOptions(**bad)


def test_spec_lists_nodes():
    address = parse_spec("es+https://one,Two:9201,[::1]:9202,one:443/wiki-18")
    assert address.nodes == ("https://one:443", "https://two:9201", "https://[::1]:9202")
    assert (address.is_cluster, address.path) == (True, "/wiki-18")


@pytest.mark.parametrize(
    "spec",
    [
        "",
        "es+http://me:hunter2@host:9200/wiki",
        "es+http://me:hunter2/x@host:9200/wiki",
        "es+http://me:hunter2/wiki",
        "me:hunter2@host:9200/wiki",
        "https://host/retrieve?key=hunter2",
        "ftp://hunter2/wiki",
        "localhost:9200/wiki",
        "es+http:/host:9200/wiki",
        "http://host:8000",
        "es+http://host:9200",
        "es+http://host:99999/wiki",
        "es+http://host:1,/wiki",
        *(f"es+http://host:9200/{index}" for index in ("*", "_all", "a,b", "Wiki", "a/_doc", "..")),
    ],
)
def test_a_bad_spec_is_refused_and_not_echoed(spec):
    with pytest.raises(UserError, match="search spec") as error:
        check_spec(spec)
    assert "hunter2" not in str(error.value)
