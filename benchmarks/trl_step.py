"""One training step of TRL's GRPOTrainer on a CPU, on a single-turn workload of `mrsearch bench`.

TRL gets the least work that its settings allow: no reference model, no second pass for old log-probabilities, no
gradient checkpointing, and no top-k or top-p cut. It takes two steps and the second is timed, so start-up and the
allocation of the optimizer's state are left out.

    pip install -r benchmarks/requirements-trl.txt     # in a virtual environment of its own
    python benchmarks/trl_step.py [workload.json] [--micro-batch N]     # the last line is JSON
"""

import argparse
import json
import os
import random
import resource
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read on import

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

WORDS = (" the", " of", " river", " city", " was", " born", " in", " who")  # one token each


class Stopwatch(TrainerCallback):
    """Keeps the times of the latest step."""

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.end = time.perf_counter()


def main(path: Path, micro_batch: int) -> None:
    workload = json.loads(path.read_text())
    groups = workload["groups"]
    rollouts = [rollout for group in groups for rollout in group["rollouts"]]
    prompt, group_size, generate = groups[0]["prompt"], len(groups[0]["rollouts"]), rollouts[0]["turns"][0]["generate"]
    if any((g["prompt"], len(g["rollouts"])) != (prompt, group_size) for g in groups) or any(
        r["turns"] != [{"episode": 0, "generate": generate, "append": 0}] for r in rollouts
    ):
        sys.exit(f"{path} needs groups of one size, and rollouts of one turn with equal lengths and nothing appended")
    if micro_batch < 1 or len(rollouts) % micro_batch:
        sys.exit(f"--micro-batch must divide the {len(rollouts)} rollouts")

    stopwatch, sampled_at, sampled_lengths = Stopwatch(), [], []

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        sampled_at.append(time.perf_counter())
        sampled_lengths.extend(map(len, completion_ids))
        return [float(rollout["rewards"][0]) for rollout in rollouts]

    random.seed(0)
    questions = Dataset.from_list([{"prompt": "".join(random.choices(WORDS, k=prompt))} for _ in groups])
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=True,
            model_init_kwargs={"dtype": workload["dtype"]},
            bf16=False,
            activation_checkpointing=False,
            beta=0.0,
            num_iterations=1,
            num_generations=group_size,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(rollouts) // micro_batch,  # all rollouts are still sampled as one batch
            shuffle_dataset=False,
            max_completion_length=generate,
            generation_kwargs={"min_new_tokens": generate},
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            optim="adamw_torch_fused",
            max_steps=2,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(workload["model"], reward, config, questions, callbacks=[stopwatch])
        trainer.remove_callback(PrinterCallback)
        trainer.train()

    sampled_tokens = sum(sampled_lengths) // config.max_steps
    prompt_tokens = trainer.state.num_input_tokens_seen // config.max_steps - sampled_tokens
    if sampled_lengths != [generate] * len(rollouts) * config.max_steps or prompt_tokens != prompt * len(rollouts):
        sys.exit(f"TRL read {prompt_tokens} tokens and sampled {sampled_tokens}, which is not the workload")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result = {
        "versions": {name: version(name) for name in ("trl", "transformers", "torch")},
        "threads": torch.get_num_threads(),
        "micro_batch": micro_batch,
        "prompt_tokens": prompt_tokens,
        "sampled_tokens": sampled_tokens,
        "step": round(stopwatch.end - stopwatch.start, 2),
        "sample": round(sampled_at[-1] - stopwatch.start, 2),
        "update": round(stopwatch.end - sampled_at[-1], 2),
        "peak_gb": round(peak / 1e9, 2),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", type=Path, default=Path(__file__).with_name("single_turn.json"))
    parser.add_argument("--micro-batch", type=int, default=4, help="rollouts in each backward pass")
    arguments = parser.parse_args()
    main(arguments.workload, arguments.micro_batch)
