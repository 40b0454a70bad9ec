"""Does the second episode of `smol` beat its first? Search-R1 gets the same searches, teacher and budget.

It trains each arm in FOLDER, resumes there, and prints a Markdown table of greedy scores for each source of TEST.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from mrsearch_jax import Trainer, load_config
from mrsearch_jax.evaluate.policy import config_for
from mrsearch_jax.evaluate.scoring import evaluate
from mrsearch_jax.rewards import normalize_answer
from mrsearch_jax.workdir.formats import read_trajectories
from mrsearch_jax.workdir.scores import bootstrap_interval, count_uses, episode_scores, final_scores

ARMS = {
    "MR-Search": {},
    "Search-R1": {"episodes": 1, "agent.max_turns": 3, "credit.estimator": "grpo"},
    "verdict": {"agent.reveal_outcome": True, "agent.stop_on_success": True, "gamma": 0.5},
}


def read_scores(evaluation: Path) -> pd.DataFrame:
    """Returns a row for each question, under its data set and id."""
    rows = {}
    for dataset, played in read_trajectories(evaluation / "trajectories.jsonl"):
        first, (em, f1) = played.episodes[0], final_scores(played)
        rows[dataset, played.question.id] = {
            "first": episode_scores(played, first)[0],
            "em": em,
            "f1": f1,
            "changed": normalize_answer(played.answer or "") != normalize_answer(first.answer or ""),
            "searches": count_uses(played.turns(), "search"),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def cell(values: pd.Series) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(100 * values.mean(), *100 * np.array(bootstrap_interval(values)))


def column(scores: pd.DataFrame, control: pd.DataFrame | None) -> dict[str, str]:
    gain = scores.em - scores["first"]
    return {
        "EM of episode 1": f"{100 * scores['first'].mean():.1f}",
        "final EM": cell(scores.em),
        "final less episode 1": cell(gain),
        "final less Search-R1": "" if control is None else cell(scores.em - control.em.loc[scores.index]),
        "EM of the better episode": f"{100 * np.maximum(scores['first'], scores.em).mean():.1f}",
        "final F1": f"{100 * scores.f1.mean():.1f}",
        "answers changed, fixed, broken": f"{scores.changed.sum()}, {(gain > 0).sum()}, {(gain < 0).sum()}",
        "searches": f"{scores.searches.mean():.2f}",
    }


def print_table(title: str, arms: dict[str, pd.DataFrame]) -> None:
    columns = [column(scores, arms.get("Search-R1")) for scores in arms.values()]
    print(f"\n| {title} | {' | '.join(arms)} |\n|---|{'---|' * len(arms)}")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(each[name] for each in columns)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("train", help="as config.data.train")
    parser.add_argument("corpus")
    parser.add_argument("test", help="as config.data.eval")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--pool", nargs="+", metavar="DATASET", help="also score these data sets as one")
    given, found = parser.parse_args(), {}
    for arm in given.arms:
        workdir, out = given.folder / arm, given.folder / f"{arm}-test"
        data = {"data.train": given.train, "data.corpus": given.corpus}
        with Trainer(load_config("smol", data | ARMS[arm]), workdir, verbose=True) as trainer:
            trainer.train()
        evaluate(config_for(str(workdir), None, {"data.eval": given.test}), str(workdir), out, reuse=True)
        found[arm] = read_scores(out)
    for dataset in found[given.arms[0]].index.unique(0):
        print_table(dataset, {arm: scores.loc[dataset] for arm, scores in found.items()})
    if given.pool:
        print_table(" and ".join(given.pool), {arm: scores.loc[given.pool] for arm, scores in found.items()})
