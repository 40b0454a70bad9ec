"""Answer recall@3 of an index, and its speed in batches and with one request per query.

python benchmarks/search_recall.py QUESTIONS SPEC [SPEC ...]
"""

import argparse
import json
import statistics
import time
from contextlib import closing

from mrsearch_jax.data import Question, read_questions
from mrsearch_jax.rewards import normalize_answer
from mrsearch_jax.search import Hit, SearchOptions, open_retriever

TOP_K = 3


def has_answer(question: Question, hits: list[Hit]) -> bool:
    """Whether a passage holds a gold answer as whole words, after the normalisation of exact match."""
    passages = [f" {normalize_answer(f'{hit.title} {hit.text}')} " for hit in hits]
    answers = filter(None, map(normalize_answer, question.golden_answers))
    return any(f" {answer} " in passage for answer in answers for passage in passages)


def measure(spec: str, questions: list[Question], repeats: int) -> dict[str, object]:
    queries = [question.question for question in questions]
    batched, single = [], []
    with closing(open_retriever(spec, SearchOptions(cache_size=0))) as retriever:
        results = retriever.search(queries, TOP_K)  # also warms up
        for _ in range(repeats):
            started = time.perf_counter()
            retriever.search(queries, TOP_K)
            middle = time.perf_counter()
            alone = [retriever.search([query], TOP_K)[0] for query in queries]
            batched.append(len(queries) / (middle - started))
            single.append(len(queries) / (time.perf_counter() - middle))
    return {
        "search": spec,
        "kind": retriever.kind,
        "recall@3": statistics.mean(map(has_answer, questions, results)),
        "batched queries/s": round(statistics.median(batched)),
        "single queries/s": round(statistics.median(single)),
        "same results either way": alone == results,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", metavar="QUESTIONS")
    parser.add_argument("specs", metavar="SPEC", nargs="+")
    parser.add_argument("--repeats", type=int, default=5, help="timed passes; the median is reported")
    args = parser.parse_args()
    questions = list(read_questions(args.questions))
    for spec in args.specs:
        print(json.dumps(measure(spec, questions, max(1, args.repeats))), flush=True)


if __name__ == "__main__":
    main()
