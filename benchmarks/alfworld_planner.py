"""ALFWorld's planner plays the held-out games in the model's place, through the real agent and worker processes.

python benchmarks/alfworld_planner.py CATALOGUE [--config.NAME=VALUE ...]
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.teachers import demonstrate
from mrsearch_jax.config import load_config
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.tasks import make_task

ENOUGH = {"episodes": 1, "agent.max_turns": 50, "context_tokens": 65536, "env.history_turns": 1}

if __name__ == "__main__":
    catalogue, *flags = sys.argv[1:] or sys.exit(__doc__)
    config = load_config("alfworld", [f"--config.env.catalogue={catalogue}", *flags])
    lamers_turns = config.agent.max_turns
    config.update_from_flattened_dict(ENOUGH)
    task = make_task(config)
    with task.opened(Path()), ThreadPoolExecutor(8) as threads:
        spec = task.rollout_spec(Chat(tiny_card(task.vocabulary()).tokenizer), "warm start")
        print(f"| Kind | Games | Won | Won within {lamers_turns} turns |\n|---|---|---|---|")
        for kind, games in task.held_out(0).items():
            played = threads.map(lambda game: demonstrate(spec, task.teacher, game, random.Random(0)), games)
            turns = [len(calls) for calls in played if calls[-1].reward > 0]
            print(f"| {kind} | {len(games)} | {len(turns)} | {sum(n <= lamers_turns for n in turns)} |", flush=True)
