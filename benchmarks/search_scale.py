"""Time and client memory of `mrsearch index` as the corpus grows, and search speed at each size. Linux only.

    python benchmarks/search_scale.py [--server=es+http://127.0.0.1:9200]

Fails unless time per passage and memory stay flat. Replaces the server's indexes named search-scale-SIZE.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from mrsearch_jax.search import open_retriever

WORDS_PER_PASSAGE, WORDS_PER_QUERY, VOCABULARY = 100, 6, 200_000
MOST_GROWTH = 1.5  # in seconds per passage, and in memory, from the smallest corpus to the largest


def sentences(count: int, length: int, seed: int) -> list[str]:
    """Zipf's law from rank 30, as in English without its stop words."""
    ranks = (30 * (VOCABULARY / 30) ** np.random.default_rng(seed).random((count, length))).astype(int)
    return [" ".join([f"w{rank}" for rank in row]) for row in ranks.tolist()]


def write_corpus(path: Path, size: int) -> None:
    with path.open("w") as file:
        for start in range(0, size, 10_000):
            for row, text in enumerate(sentences(min(10_000, size - start), WORDS_PER_PASSAGE, start), start):
                print(json.dumps({"id": str(row), "title": f"t{row // 5}", "text": text}), file=file)


def measure_indexing(corpus: Path, spec: str) -> dict[str, float]:
    """Anonymous memory is what can run out. The resident size also counts mapped index files, which the OS evicts."""
    command = [sys.executable, "-m", "mrsearch_jax", "index", str(corpus), f"--search={spec}", "--overwrite"]
    peaks = {"RssAnon": 0, "VmRSS": 0}
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for name, kib in re.findall(r"(RssAnon|VmRSS):\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peaks[name] = max(peaks[name], int(kib))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "seconds": round(seconds, 1),
        "client_cpu_seconds": round(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, 1),
        "anonymous_mib": peaks["RssAnon"] // 1024,
        "resident_mib": peaks["VmRSS"] // 1024,
    }


def measure_search(spec: str) -> int:
    with closing(open_retriever(spec)) as retriever:
        retriever.search(sentences(500, WORDS_PER_QUERY, 1), 3)
        queries, started = sentences(1000, WORDS_PER_QUERY, 2), time.perf_counter()
        retriever.search(queries, 3)
        return round(len(queries) / (time.perf_counter() - started))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", help="es+http(s)://HOST:PORT; without it, the embedded index")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for size in sorted(args.sizes):
            corpus, spec = Path(folder, "corpus.jsonl"), f"{args.server or folder}/search-scale-{size}"
            write_corpus(corpus, size)
            rows.append({"passages": size, **measure_indexing(corpus, spec), "queries/s": measure_search(spec)})
            print(json.dumps(rows[-1]), flush=True)
    small, large = rows[0], rows[-1]
    if large["seconds"] / large["passages"] > MOST_GROWTH * small["seconds"] / small["passages"]:
        sys.exit("time grows faster than the corpus")
    if large["anonymous_mib"] > MOST_GROWTH * small["anonymous_mib"]:
        sys.exit("client memory grows with the corpus")


if __name__ == "__main__":
    main()
