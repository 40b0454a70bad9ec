"""How the step's time and memory grow with ten times the rollouts, and with a context limit four times as high.

python benchmarks/scaling.py [workload.json] [--config.NAME=VALUE ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def bench(label: str, path: Path, *flags: str) -> dict[str, float]:
    """In a process of its own, so that its peak memory is its own."""
    command = [sys.executable, "-m", "mrsearch_jax", "bench", str(path), *flags]
    line = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1]
    print(f"{label}: {line}", flush=True)
    return json.loads(line)


def main(path: Path, flags: list[str]) -> None:
    workload = json.loads(path.read_text())
    longest = max(
        group["prompt"] + sum(turn["generate"] + turn["append"] for turn in rollout["turns"])
        for group in workload["groups"]
        for rollout in group["rollouts"]
    )
    base = bench("as it is", path, *flags)
    longer = bench("4 x the context limit", path, *flags, f"--config.context_tokens={4 * longest}")
    with tempfile.TemporaryDirectory() as folder:
        tenfold = Path(folder, "workload.json")  # bench draws a new prompt for every group
        tenfold.write_text(json.dumps(workload | {"groups": workload["groups"] * 10}))
        more = bench("10 x the rollouts", tenfold, *flags)
    print(f"4 x the context limit takes {longer['step'] / base['step']:.2f} times as long.")
    print(f"10 x the rollouts take {more['step'] / base['step']:.2f} times as long,", end=" ")
    print(f"in {more['device_gb'] / base['device_gb']:.4f} times the device memory.")


if __name__ == "__main__":
    paths = [Path(argument) for argument in sys.argv[1:] if not argument.startswith("--")]
    flags = [argument for argument in sys.argv[1:] if argument.startswith("--")]
    main(paths[0] if paths else Path(__file__).with_name("workload.json"), flags)
