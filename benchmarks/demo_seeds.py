"""Runs the demo on several seeds, prints a Markdown table, and fails unless each run learned what the docs claim.

python benchmarks/demo_seeds.py FOLDER [SEED ...]
"""

import json
import subprocess
import sys
import time
from pathlib import Path


def mrsearch(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "mrsearch_jax", *arguments], check=True, stdout=sys.stderr)


def measure(workdir: Path, seed: str) -> bool:
    start = time.perf_counter()
    mrsearch("train", "--config=demo", f"--workdir={workdir}", f"--config.seed={seed}")
    seconds = time.perf_counter() - start
    mrsearch("eval", f"--model={workdir}", f"--out={workdir}/hidden", "--config.agent.memory=none")
    first, sampled, *_, last = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    hidden = json.loads((workdir / "hidden/results.json").read_text())["datasets"]["world"]["em_by_episode"][-1]
    valid = [1 - first["eval/invalid_share"], 1 - sampled["invalid_share"]]
    shares = [*valid, first["eval/em"], last["eval/em"], last["eval/em_episode_1"], last["eval/em_episode_3"], hidden]
    print(f"| {seed} | {' | '.join(f'{100 * share:.1f}' for share in shares)} | {seconds:.0f} |", flush=True)
    gain = last["eval/em"] - first["eval/em"]
    return gain >= 0.2 and min(valid) >= 0.95 and last["eval/em_episode_3"] > last["eval/em_episode_1"]


if __name__ == "__main__":
    folder, *seeds = sys.argv[1:] or sys.exit(__doc__)
    print("| Seed | Valid, greedy | Valid, sampled | EM before | EM after | Episode 1 | Episode 3 | Hidden | Seconds |")
    print("|---" * 9 + "|", flush=True)
    learned = [measure(Path(folder, f"seed-{seed}"), seed) for seed in seeds or ("0", "1", "2")]
    sys.exit(
        0 if all(learned) else "a run fell short: a gain of 20 points, 95% valid actions, last episode above first"
    )
