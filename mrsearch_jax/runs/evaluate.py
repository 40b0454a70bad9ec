"""Evaluation and single questions: the training step's engine and agent, without the update."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mrsearch_jax.agents.mr_search import Trajectory
from mrsearch_jax.config import make_config
from mrsearch_jax.data import Question
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.runs import display
from mrsearch_jax.runs.scores import evaluation_scores, json_lines
from mrsearch_jax.runs.setup import Setup, load_datasets, searching
from mrsearch_jax.runs.workdir import Workdir, write_atomically

FORMAT = 1  # of results.json and the trajectories beside it


def answer_all(
    setup: Setup, policy: Decoder, datasets: Mapping[str, Sequence[Question]]
) -> dict[str, list[Trajectory]]:
    trajectories = {}
    for name, questions in datasets.items():
        with display.bar(f"evaluating {name}", len(questions)) as advance:
            rollouts = setup.sampler.run(policy, [[setup.agent(question)] for question in questions], advance)
        trajectories[name] = [rollout.result for rollout in rollouts]
    return trajectories


def evaluate(config: ConfigDict, model: str, out: Path, limit: int = 0) -> dict[str, Any]:
    datasets = load_datasets(config.data.eval, limit)
    if not datasets:
        raise UserError("config.data.eval is empty: name your questions with --config.data.eval=FILE")
    out.mkdir(parents=True, exist_ok=True)
    home, corpus = out, config.data.corpus
    if checkpoint := Workdir.find_checkpoint(model):
        workdir = checkpoint[0]
        trained_on = workdir.read()["config"]["data"]["corpus"]
        if corpus in ("", trained_on) and not config.search and (workdir.path / "index").exists():
            home, corpus = workdir.path, trained_on
            config = make_config(config.to_dict(), ["--config.data.corpus="])  # indexed already
    with searching(config, home) as retriever:
        setup = Setup.create(config, model, retriever)
        setup.check_room(question for questions in datasets.values() for question in questions)
        settings = setup.settings() | {"corpus": corpus, "limit": limit}
        with setup.sampler.stopping_on_signals():
            trajectories = answer_all(setup, setup.model.load(), datasets)
    scores = {name: evaluation_scores(answered) for name, answered in trajectories.items()}
    results = {"format": FORMAT, "datasets": scores, "settings": settings}
    write_atomically(
        out / "trajectories.jsonl", "".join(json_lines(t, dataset=name) for name, t in trajectories.items())
    )
    write_atomically(out / "results.json", json.dumps(results, indent=2) + "\n")
    return results


def ask(config: ConfigDict, model: str, question: str) -> Trajectory:
    """Prints each turn as it happens."""
    if not question.strip():
        raise UserError("the question is empty")
    checkpoint = Workdir.find_checkpoint(model)
    if not config.search and not checkpoint:
        raise UserError("there is nothing to search: name an index or a server with --search")
    with searching(config, checkpoint[0].path if checkpoint else Path()) as retriever:
        setup = Setup.create(config, model, retriever)
        asked = Question("", question.strip(), ())
        setup.check_room([asked])
        agent = setup.agent(asked, display.turn_printer())
        with setup.sampler.stopping_on_signals():
            return setup.sampler.run(setup.model.load(), [[agent]])[0].result
