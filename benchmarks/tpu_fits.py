"""Compiles every paper-scale config for its slice, and prints the table of docs/tpu.md.

    python benchmarks/tpu_fits.py results.jsonl [--table-only]

Each result is appended to the file as it comes, and a second call goes on where the first stopped.
"""

import argparse
import dataclasses
import hashlib
import json
import time
from pathlib import Path

import jax

from mrsearch_jax.config import load_config
from mrsearch_jax.planning import plan
from mrsearch_jax.planning.slices import GIB, find_slice
from mrsearch_jax.variants import SEARCH_VARIANTS

MAIN = [
    *(("paper_3b", tpu) for tpu in ("v5e-16", "v6e-16")),
    *(("paper_7b", tpu) for tpu in ("v5p-32", "v6e-32", "v4-64")),
    ("asearcher_7b", "v5p-32"),
    ("paper_7b --config.lora.rank=32", "v6e-4"),
    ("paper_7b", "v5e-4"),
]
BASELINES = ("search_r1", "search_r1_matched")
OTHERS = [
    ("paper_7b:ppo", "v5p-64"),
    *((game, "v6e-16") for game in ("sokoban", "minesweeper", "webshop")),
    *((f"paper_7b:{variant}", "v5p-32") for variant in SEARCH_VARIANTS if variant != "ppo"),
    *((f"paper_3b:{variant}", "v6e-16") for variant in BASELINES),
    *((f"asearcher_7b:{variant}", "v5p-32") for variant in (*BASELINES, "exploration", "step_level", "last_episode")),
]


def compile_case(case: str, tpu: str, quick: bool, earlier: list[dict]) -> dict:
    name, *flags = case.split()
    config, where = load_config(name, flags), find_slice(tpu)
    architecture = plan.architecture_of(config)
    program = hashlib.sha256(plan.abstract_step(config, architecture, where).lower().as_text().encode()).hexdigest()
    for row in earlier:
        if (row["program"], row["tpu"], row["quick"]) == (program, tpu, quick):
            return row | {"case": case}
    start = time.process_time()
    result = dataclasses.asdict(plan.measure(config, architecture, where, quick))
    return result | {"case": case, "quick": quick, "program": program, "cpu_seconds": time.process_time() - start}


def table(rows: list[dict]) -> str:
    def cells(row: dict | None) -> list[str]:
        if row is None:
            return ["", ""]
        peak = f"{row['peak_bytes_per_chip'] / GIB:.1f}"
        if row["source"] == "arithmetic":
            return [f"over {peak}: **does not fit**", ""]
        return [peak if row["fits"] else f"{peak}: **does not fit**", f"{row['cpu_seconds']:.0f}"]

    found = {(row["case"], row["tpu"], row["quick"]): row for row in rows}
    lines = [
        "| Config | Slice | Mesh | Slots | Limit, GiB | Peak, GiB | CPU s | `--quick` peak | CPU s |",
        "|---" * 9 + "|",
    ]
    for case, tpu in MAIN + OTHERS:
        full, quick = found.get((case, tpu, False)), found.get((case, tpu, True))
        if row := full or quick:
            settings = ["{data} x {model}".format(**row["mesh"]), str(row["slots"])]
            limit = f"{row['hbm_bytes_per_chip'] / GIB:.2f}"
            lines.append(f"| {' | '.join([f'`{case}`', tpu, *settings, limit, *cells(full), *cells(quick)])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--table-only", action="store_true")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    rows = [json.loads(line) for line in args.results.read_text().splitlines()] if args.results.exists() else []
    cases = [(*case, True) for case in MAIN + OTHERS] + [(*case, False) for case in MAIN]
    for case in [] if args.table_only else cases:
        if not any((row["case"], row["tpu"], row["quick"]) == case for row in rows):
            rows.append(compile_case(*case, rows))
            with args.results.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
            jax.clear_caches()
    print(table(rows))


if __name__ == "__main__":
    main()
