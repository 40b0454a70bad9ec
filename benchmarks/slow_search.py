"""What slow searches cost on the blocking schedule and on the default one, with 20 rollouts for every slot.

python benchmarks/slow_search.py [SECONDS_PER_SEARCH ...]
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from mrsearch_jax.cli import main as mrsearch


def workload(search_seconds: float) -> dict[str, object]:
    rng = random.Random(0)

    def rollout() -> dict[str, object]:
        turns = [{"episode": n // 2, "generate": rng.randint(10, 80), "append": rng.randint(40, 120)} for n in range(6)]
        return {"rewards": rng.choices((0, 1), k=3), "turns": turns}

    groups = [{"prompt": 100, "rollouts": [rollout() for _ in range(5)]} for _ in range(32)]
    return {"model": "tiny", "dtype": "float32", "search_seconds": search_seconds, "groups": groups}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "workload.json")
        for delay in map(float, sys.argv[1:] or (0, 0.02, 0.1)):
            path.write_text(json.dumps(workload(delay)))
            for deterministic in (True, False):
                print(f"search_seconds={delay} deterministic={deterministic}", flush=True)
                if mrsearch(["bench", str(path), "--config.engine.slots=8", f"--config.deterministic={deterministic}"]):
                    sys.exit(1)
