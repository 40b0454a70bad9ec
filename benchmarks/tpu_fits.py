"""Plans and prices each shipped config on its machine, and prints the table of docs/tpu.md.

    python benchmarks/tpu_fits.py FOLDER

Each result is kept in FOLDER, so a second call goes on where the first stopped. Memory is the compiler's, if that
is installed, and otherwise a lower bound.
"""

import json
import subprocess
import sys
from pathlib import Path

CASES = [
    ("colab", "v5e-1"),
    ("colab", "t4-1"),
    ("kaggle", "v5e-8"),
    ("kaggle", "a100-40gb-1"),
    ("kaggle:qwen3_5", "h100-1"),
    ("paper_3b", "v5e-16"),
    ("paper_3b", "h100-1"),
    *(("paper_7b", machine) for machine in ("v5p-32", "v4-64", "v6e-32", "h100-8")),
    ("asearcher_7b", "v5p-32"),
    ("long_context", "v6e-32"),
    ("minesweeper", "v6e-16"),
    ("alfworld", "v6e-16"),
]


def planned(config: str, machine: str, folder: Path) -> dict:
    if not (file := folder / f"{config}-{machine}.json").exists():
        command = [sys.executable, "-m", "mrsearch_jax", "plan", f"--config={config}", f"--tpu={machine}", "--json"]
        file.write_bytes(subprocess.check_output(command))
    return json.loads(file.read_bytes())


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
    folder.mkdir(parents=True, exist_ok=True)
    print("| Config | Machine | Mesh | Slots | Remat | GiB, of the limit | Step, s | Run, hours |\n" + "|---" * 8 + "|")
    for config, machine in CASES:
        plan = planned(config, machine, folder)
        sizes = ("{data} × {model}".format(**plan["mesh"]), plan["slots"], "on" if plan["remat"] else "off")
        bound = "≥ " if plan["source"] == "arithmetic" else ""
        memory = f"{bound}{plan['peak_bytes_per_chip'] / 2**30:.1f} of {plan['hbm_bytes_per_chip'] / 2**30:.1f}"
        prices = (f"{plan['priced_seconds']['step']:.0f}", f"{plan['priced_hours']:.1f}")
        print(f"| `{config}` | {' | '.join(map(str, (machine, *sizes, memory, *prices)))} |", flush=True)
