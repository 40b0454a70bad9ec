"""Evaluation: the training step's engine and agents, without the update."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from ml_collections import ConfigDict

from mrsearch_jax import progress
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.loading import make_config
from mrsearch_jax.data import Question
from mrsearch_jax.errors import UserError
from mrsearch_jax.hosts import together
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.paths import PathLike, index_home, reachable, write_atomically
from mrsearch_jax.trainer.setup import Setup, make_task
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.formats import RESULTS_FORMAT, json_lines, read_trajectories
from mrsearch_jax.workdir.scores import evaluation_scores

_WAVES = 16  # a part of an evaluation, the most that an interruption loses, fills every slot so many times


def play(
    setup: Setup, policy: Decoder, questions: Sequence[Question], advance: Callable[[], None], first: int = 0
) -> list[Trajectory]:
    """`eval_samples` rollouts of each question, from all hosts. `first` is the first one's place in its data set."""
    samples = setup.config.eval_samples
    groups = [[setup.tested_player(question) for _ in range(samples)] for question in questions]
    return together.all_results(setup.sampler.run(policy, groups, advance, first * samples))


def evaluate(config: ConfigDict, model: str, folder: PathLike, limit: int = 0) -> dict[str, Any]:
    """Keeps its finished parts until the end, and takes them up again if nothing that they depend on has changed."""
    out, corpus = reachable(folder), config.data.corpus
    home = index_home(out)
    if checkpoint := Workdir.find_checkpoint(model):
        trained_on, its_home = checkpoint[0].read()["config"]["data"]["corpus"], index_home(checkpoint[0].path)
        if corpus in ("", trained_on) and not config.search and (its_home / "index").exists():
            home, corpus = its_home, trained_on
            config = make_config(config.to_dict(), ["--config.data.corpus="])  # indexed already
    task = make_task(config)
    if not (datasets := task.held_out(limit)):
        raise UserError("there is nothing to evaluate: name your questions with --config.data.eval=FILE")
    together.check_same_job(config, datasets)
    together.on_first(lambda: _check_writable(out))
    with task.opened(home) as retrieval:
        setup = Setup.create(config, model, task)
        step = setup.model.checkpoint and setup.model.checkpoint[1]
        together.check_same({"model": model, "checkpoint": step, "retrieval": retrieval})
        setup.check_room(question for questions in datasets.values() for question in questions)
        policy = setup.model.load()
        settings = _settings(setup, policy, model) | {"retrieval": retrieval, "corpus": corpus, "limit": limit}
        meaning = repr((settings, config.search_options.to_dict(), datasets))
        parts = out / f"unfinished-{hashlib.sha256(meaning.encode()).hexdigest()[:16]}"
        with setup.sampler.stopping_on_signals():
            trajectories = dict(_play_in_parts(setup, policy, datasets, parts))
    episodes = setup.tested_player.episodes
    scores = {name: evaluation_scores(played, episodes, config.eval_samples) for name, played in trajectories.items()}
    results = {"format": RESULTS_FORMAT, "datasets": scores, "settings": settings}

    def write() -> None:
        (out / "results.json").unlink(missing_ok=True)  # so that it never stands beside another model's trajectories
        write_atomically(out / "trajectories.jsonl", "".join(json_lines(t, dataset=n) for n, t in trajectories.items()))
        write_atomically(out / "results.json", json.dumps(results, indent=2) + "\n")
        parts.rmtree()

    together.on_first(write)
    return results


def _check_writable(folder: epath.Path) -> None:
    """Before the work, and not after it."""
    write_atomically(folder / ".writable", "")
    (folder / ".writable").unlink()


def _play_in_parts(
    setup: Setup, policy: Decoder, datasets: Mapping[str, Sequence[Question]], folder: epath.Path
) -> Iterator[tuple[str, list[Trajectory]]]:
    samples = setup.config.eval_samples
    size = -(-_WAVES * setup.config.engine.slots * setup.model.mesh.shape["data"] // samples)
    for number, (name, questions) in enumerate(datasets.items()):
        if done := together.on_first(functools.partial(_read_parts, folder, number)):
            progress.note(f"{name}: resuming after {len(done) // samples} questions.")
        with progress.bar(f"evaluating {name}", len(questions) * samples, len(done), together.count()) as advance:
            for first in range(len(done) // samples, len(questions), size):
                played = play(setup, policy, questions[first : first + size], advance, first)
                if together.is_first():
                    write_atomically(folder / f"{number}-{len(done)}.jsonl", json_lines(played))
                done += played
        yield name, done


def _read_parts(folder: epath.Path, dataset: int) -> list[Trajectory]:
    """A part is named after its data set's number and its first trajectory's."""
    done: list[Trajectory] = []
    while (part := folder / f"{dataset}-{len(done)}.jsonl").exists():
        done += [trajectory for _, trajectory in read_trajectories(part)]
    return done


def _settings(setup: Setup, policy: Decoder, name: str) -> dict[str, Any]:
    """What a score depends on."""
    config, model = setup.config, setup.model
    checksums = jax.jit(lambda leaves: jnp.stack([leaf.view(jnp.uint32).sum() for leaf in leaves]))
    return setup.task.settings() | {
        "model": name,
        "checkpoint": model.checkpoint and model.checkpoint[1],
        "weights": hashlib.sha256(jax.device_get(checksums(jax.tree.leaves(policy))).tobytes()).hexdigest()[:16],
        "dtype": model.abstract.dtype,
        "agent": config.agent.to_dict(),
        "episodes": setup.tested_player.episodes,
        "samples": config.eval_samples,
        "agreement": config.eval_agreement,
        "decoding": config.eval_sampling.to_dict(),
        **{name: config[name] for name in ("context_tokens", "seed", "deterministic", "reward")},
    }
