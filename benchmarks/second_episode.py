"""Does a real model's second episode beat its first? Every arm has the searches and the budget of `smol`.

It trains each arm in FOLDER, and resumes there. It prints a Markdown table of the scores on TEST, before and after RL,
and draws FOLDER/second_episode.png.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mrsearch_jax import Trainer, load_config
from mrsearch_jax.evaluate.policy import config_for
from mrsearch_jax.evaluate.scoring import evaluate
from mrsearch_jax.rewards import normalize_answer
from mrsearch_jax.workdir.formats import read_trajectories
from mrsearch_jax.workdir.scores import bootstrap_interval, episode_scores, final_scores

ARMS = {
    "follow_up": {"warm_start.teacher": "follow_up"},
    "second_look": {"warm_start.teacher": "second_look"},
    "Search-R1": {"warm_start.teacher": "follow_up", "episodes": 1, "agent.max_turns": 3, "credit.estimator": "grpo"},
}
SAMPLED = {"eval_sampling.temperature": 0.8}  # as in training

Scores = dict[str, pd.DataFrame]  # for each arm, what `score` returns


def score(checkpoint: Path, changes: dict, out: Path) -> pd.DataFrame:
    """Evaluates the checkpoint, unless `out` has that already. Returns a row for each question."""
    evaluate(config_for(str(checkpoint), None, changes), str(checkpoint), out, reuse=True)
    rows = {}
    for dataset, played in read_trajectories(out / "trajectories.jsonl"):
        first = played.episodes[0]
        queries = [normalize_answer(call.argument) for call in played.turns() if call.action == "search"]
        rows[dataset, played.question.id] = {
            "first": episode_scores(played, first)[0],
            "final": final_scores(played)[0],
            "changed": normalize_answer(played.answer or "") != normalize_answer(first.answer or ""),
            "new_query": len(set(queries)) > 1,
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def cell(values: pd.Series) -> str:
    low, high = bootstrap_interval(values)
    return f"{100 * values.mean():.1f} ({100 * low:.1f} to {100 * high:.1f})"


def row(scores: pd.DataFrame, warm_start: pd.DataFrame | None, control: pd.DataFrame | None) -> dict[str, str]:
    """Returns the table's cells. Every difference is paired by question."""
    final = scores["final"]
    gain = final - scores["first"]
    return {
        "Episode 1": f"{100 * scores['first'].mean():.1f}",
        "Final": cell(final),
        "Less episode 1": cell(gain),
        "Less Search-R1": "" if control is None else cell(final - control["final"]),
        "Less before RL": "" if warm_start is None else cell(final - warm_start["final"]),
        "Changed, fixed, broken": f"{scores['changed'].sum()}, {(gain > 0).sum()}, {(gain < 0).sum()}",
        "New second queries, %": f"{100 * scores['new_query'].mean():.0f}",
    }


def print_table(before: Scores, after: Scores) -> None:
    rows = {f"{arm}, before RL": row(before[arm], None, before.get("Search-R1")) for arm in before}
    rows |= {f"{arm}, after RL": row(after[arm], before[arm], after.get("Search-R1")) for arm in after}
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(f"| | {' | '.join(table.columns)} |\n|---|{'---|' * len(table.columns)}")
    for cells in table.itertuples():
        print(f"| {' | '.join(cells)} |")


def draw(before: Scores, after: Scores, picture: Path) -> None:
    figure = Figure(figsize=(9.5, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, title, found in zip(panels, ("before RL", "after RL"), (before, after), strict=True):
        for place, (arm, scores) in enumerate(found.items()):
            bars = {0.0: "final"} if arm == "Search-R1" else {-0.2: "first", 0.2: "final"}
            for offset, answer in bars.items():
                mean = 100 * scores[answer].mean()
                margins = np.abs(100 * np.array(bootstrap_interval(scores[answer])) - mean)
                color = "C0" if answer == "first" else "C1"
                axes.bar(place + offset, mean, 0.4, yerr=margins[:, None], color=color, label=f"{answer} answer")
        axes.set_xticks(range(len(found)), [arm.replace(", ", ",\n") for arm in found])
        axes.set_title(title)
    panels[0].set_ylabel("held-out EM, %")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles[:2], labels[:2], loc="outside lower center", ncols=2)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("train", help="as config.data.train")
    parser.add_argument("corpus")
    parser.add_argument("test", help="as config.data.eval")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    training = {"data.train": given.train, "data.corpus": given.corpus, "seed": given.seed, "keep_checkpoints": 1}
    testing = {"data.eval": given.test}
    before: Scores = {}
    after: Scores = {}
    for arm in given.arms:
        workdir = given.folder / f"{arm}-{given.seed}"
        with Trainer(load_config("smol", training | ARMS[arm]), workdir, verbose=True) as trainer:
            trainer.train()
        for found, step in (before, 0), (after, trainer.config.steps):
            checkpoint = workdir / "checkpoints" / str(step)
            out = given.folder / f"{workdir.name}-step-{step}"
            found[arm] = score(checkpoint, testing, out / "greedy")
            if arm == "follow_up":
                found["follow_up, sampled"] = score(checkpoint, testing | SAMPLED, out / "sampled")
    print_table(before, after)
    draw(before, after, given.folder / "second_episode.png")
