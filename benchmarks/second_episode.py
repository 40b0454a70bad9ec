"""Does a real model's second episode beat its first? Every arm has the searches and the budget of `smol`.

It trains each arm in FOLDER, resumes there, and prints a Markdown table of greedy scores on TEST.
"""

import argparse
from pathlib import Path

from mrsearch_jax import Trainer, load_config
from mrsearch_jax.evaluate.policy import config_for
from mrsearch_jax.evaluate.scoring import evaluate

ARMS = {
    "follow_up": {"warm_start.teacher": "follow_up"},
    "second_look": {"warm_start.teacher": "second_look"},
    "Search-R1": {"warm_start.teacher": "follow_up", "episodes": 1, "agent.max_turns": 3, "credit.estimator": "grpo"},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("train", help="as config.data.train")
    parser.add_argument("corpus")
    parser.add_argument("test", help="as config.data.eval")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    given = parser.parse_args()
    for seed in given.seeds:
        for arm in given.arms:
            workdir = given.folder / f"{arm}-{seed}"
            changes = {"data.train": given.train, "data.corpus": given.corpus, "seed": seed, "keep_checkpoints": 1}
            with Trainer(load_config("smol", changes | ARMS[arm]), workdir, verbose=True) as trainer:
                trainer.train()
            tested = config_for(str(workdir), None, {"data.eval": given.test})
            evaluate(tested, str(workdir), f"{workdir}-test", reuse=True)
