"""Folders as training and evaluation leave them, with outcomes that are known by construction."""

import json
import re

from mrsearch_jax.agents.trajectory import Episode, Trajectory
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.search import Hit
from mrsearch_jax.workdir.formats import json_lines

ANSWERS = {
    "fixed": ("Lyon", "the PARIS"),
    "broken": ("Paris", "Lyon"),
    "right": ("Paris", None),  # the last answer given stands
    "wrong": (None, "Paris Hilton"),
}
BOARDS = ("#####\n#PXO#\n#___#\n#####", "#####\n#_P√#\n#___#\n#####", "#####\n#_XO#\n#P__#\n#####")


def searching(outcome, name="q", passage="Paris lies on the Seine."):
    episodes = []
    for answer, advantage in zip(ANSWERS[outcome], (-0.25, 1.0), strict=True):
        hits = [Hit("1", "France", passage, 2.0), Hit("2", "Rivers", "The Rhône meets the Saône.", 1.0)]
        turns = [Call("<search>capital</search>", "search", "capital", 5, hits, advantage=advantage)]
        reward = float(answer in ("Paris", "the PARIS"))
        if answer:
            turns.append(Call(f"<answer>{answer}</answer>", "answer", answer, 3, reward=reward, advantage=advantage))
        episodes.append(Episode(turns, answer, reward))
    return Trajectory(Question(name, f"Capital {name}?", ("Paris",)), episodes)


def playing(start=BOARDS[0], lost=BOARDS[2], won=BOARDS[1]):
    first = [Call("<action>down</action>", "act", "down", 3, observation=lost, reward=-0.1, advantage=-2.0)]
    second = [
        Call("That was idle. <remark>Push right.</remark>", "reflect", "Push right.", 9, advantage=0.5),
        Call("<action>right</action>", "act", "right", 3, observation=won, reward=10.0, advantage=2.0),
    ]
    return Trajectory(Question("7", start, ()), [Episode(first, None, -0.1, False), Episode(second, None, 10.0, True)])


def write_run(folder, rows=(), steps=None, recorded=None, **config):
    (folder / "trajectories").mkdir(parents=True)
    run = {"format": 1, "config": config, "inputs": {"retrieval": "bm25"}}
    (folder / "run.json").write_text(json.dumps(run | (recorded or {})))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for step, trajectories in (steps or {}).items():
        (folder / "trajectories" / f"{step:06d}.jsonl").write_text(json_lines(trajectories, step=step))
    return folder


def write_evaluation(folder, datasets, scores=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    figures = {
        name: {"count": len(played), "em": 0.5, "em_by_episode": [0.5, 0.5]} | (scores or {}).get(name, {})
        for name, played in datasets.items()
    }
    (folder / "results.json").write_text(json.dumps({"format": 1, "datasets": figures, "settings": settings}))
    (folder / "trajectories.jsonl").write_text("".join(json_lines(t, dataset=name) for name, t in datasets.items()))
    return folder


def embedded(page):
    """The sources and the trajectories that a page holds."""
    report, trajectories = map(json.loads, re.findall(r'type="application/json".*?>(.*?)</script>', page.read_text()))
    return report["sources"], trajectories
