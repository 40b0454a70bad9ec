"""Does credit across episodes win the guessing game? For each seed, gamma 0 and gamma 1 are forks of one warm start.

It keeps each seed's wins in FOLDER. From all the seeds there, it prints a Markdown table and draws FOLDER/guess.png.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mrsearch_jax import Trainer, load_config
from mrsearch_jax.experiments.comparison import t_interval
from mrsearch_jax.workdir.scores import bootstrap_interval, final_scores

MODELS = {
    "tiny": {},
    "SmolLM2": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "chat.template": "plain",
        "context_tokens": 48,
        "agent.turn_tokens": 10,
        "warm_start.steps": 200,
        "warm_start.batch_size": 8,
        "warm_start.learning_rate": 2e-4,
        "steps": 60,
        "eval_every": 30,
        "questions_per_step": 16,
        "optimizer.learning_rate": 2e-5,
        "optimizer.schedule": "constant",
        "env.eval_tasks": 350,
        "engine.slots": 32,
        "engine.prefill_tokens": 128,
        "engine.micro_batch_tokens": 256,
    },
}
ARMS = {"gamma 0": {"gamma": 0.0}, "gamma 1": {"gamma": 1.0}}
# On seed 0, both of the tiny model's arms tried the config's rate and this one, and each kept its better one.
TUNED = {("tiny", "gamma 0"): {"optimizer.learning_rate": 5e-4}}
DERIVED = {"independent tries": 37.0, "the teacher": 67.8, "bisection": 100.0}  # tests/envs/test_guess.py derives them

Wins = dict[str, dict[str, list[bool]]]  # by arm and then by step, whether each held-out task was won


def held_out_wins(trainer: Trainer) -> list[bool]:
    trainer.evaluate()
    return [bool(final_scores(trial)[0]) for trial in trainer.evaluated]


def run_seed(model: str, seed: int) -> Wins:
    with Trainer(load_config("guess", MODELS[model] | {"seed": seed}), verbose=True) as start:
        before = held_out_wins(start)
        wins = {arm: {"0": before} for arm in ARMS}
        for arm, changes in ARMS.items():
            with start.fork(changes | TUNED.get((model, arm), {})) as trainer:
                for step in range(1, trainer.config.steps + 1):
                    trainer.step()
                    if step % trainer.config.eval_every == 0:
                        wins[arm][str(step)] = held_out_wins(trainer)
    return wins


def cell(percent_ST: np.ndarray) -> str:
    """Returns the mean over seeds and tasks. Its interval covers the seeds or, if there is only one, the tasks."""
    low, high = t_interval(percent_ST.mean(axis=1)) if len(percent_ST) > 1 else bootstrap_interval(percent_ST[0])
    return f"{percent_ST.mean():.1f} ({low:.1f} to {high:.1f})"


def report(folder: Path) -> None:
    files = {model: found for model in MODELS if (found := sorted(folder.glob(f"{model}-*.json")))}
    figure = Figure(figsize=(1.5 + 4 * len(files), 3.8), layout="constrained")
    panels = figure.subplots(1, len(files), squeeze=False, sharey=True)[0]
    print("| pass@3 | Seeds | Warm start | Gamma 0 | Gamma 1 | Less the warm start | Less gamma 0 |\n|" + "---|" * 7)
    for (model, paths), axes in zip(files.items(), panels, strict=True):
        seeds: list[Wins] = [json.loads(path.read_text()) for path in paths]
        steps = list(map(int, seeds[0]["gamma 1"]))
        # The axes are the arm, the evaluation, the seed and the task.
        percent_AEST = 100.0 * np.array([[list(seed[arm].values()) for seed in seeds] for arm in ARMS]).swapaxes(1, 2)
        warm = percent_AEST[0, 0]
        control, method = percent_AEST[:, -1]
        cells = map(cell, [warm, control, method, method - warm, method - control])
        print(f"| {model} | {len(seeds)} | {' | '.join(cells)} |")
        for index, arm in enumerate(ARMS):
            lines = axes.plot(steps, percent_AEST[index].mean(axis=-1), f"C{index}.-", alpha=0.7)
            lines[0].set_label(arm)
        for score in DERIVED.values():
            axes.axhline(score, color="grey", linestyle=":", linewidth=1)
        axes.set(title=f"The guessing game, with the {model} model", xlabel="step of RL", xticks=steps, ylim=(30, 103))
    panels[0].set_ylabel("held-out pass@3, %")
    panels[-1].secondary_yaxis("right").set_yticks(list(DERIVED.values()), list(DERIVED))
    figure.legend(*axes.get_legend_handles_labels(), title="a line for each seed", loc="outside lower center", ncols=2)
    figure.savefig(folder / "guess.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("seeds", nargs="+", type=int)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for seed in given.seeds:
        file = given.folder / f"{given.model}-{seed}.json"
        if not file.exists():
            file.write_text(json.dumps(run_seed(given.model, seed)))
    report(given.folder)
