"""Evaluation: the training step's engine and agents, without the update."""

import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from mrsearch_jax.agents.play import RolloutSpec
from mrsearch_jax.agents.player import rollout
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.fields import flatten
from mrsearch_jax.config.loading import make_config
from mrsearch_jax.config.saving import as_json
from mrsearch_jax.data import Question
from mrsearch_jax.endpoints.judge import JUDGE, Judge, final_verdict
from mrsearch_jax.endpoints.options import is_hosted, parse_address
from mrsearch_jax.errors import UserError
from mrsearch_jax.evaluate.eval_model import Examinee, make_examinee
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.runtime.paths import PathLike, index_home, reachable, write_atomically, write_together
from mrsearch_jax.step.sampler import Groups, Sampler, all_results
from mrsearch_jax.tasks import make_task
from mrsearch_jax.tasks.task import Task
from mrsearch_jax.tasks.world import CORPUS
from mrsearch_jax.workdir.diagnostics import signal_means
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.formats import RESULTS_FORMAT, json_lines, questions_digest, read_trajectories
from mrsearch_jax.workdir.scores import bootstrap_interval, evaluation_scores

_FOLLOWED = ("em", "f1", "searches", "invalid_share", "overflow_share", "reward", "signal", JUDGE)  # during training
_WAVES = 16  # a part of an evaluation, the most that an interruption loses, fills every slot so many times
# A host may have its own copy of a file, and its own search server: questions are compared by content.
_FREE_AMONG_HOSTS = (
    "search",
    "data.train",
    "data.eval",
    "data.corpus",
    "search_options.ca_file",
    "search_options.encoder",
)


def check_same_job(config: ConfigDict, held_out: Mapping[str, Sequence[Question]]) -> None:
    if multihost.count() > 1:
        fields = {f"config.{name}": value for name, value in flatten(as_json(config)) if name not in _FREE_AMONG_HOSTS}
        multihost.check_same(fields | {"held-out questions": list(map(questions_digest, held_out.values()))})


def as_questions(given: Any) -> list[Question]:
    """Of one or several, each a `Question` or its text."""
    questions = []
    for each in [given] if isinstance(given, str | Question) else given:
        if not isinstance(each, str | Question):
            raise UserError(f"a question must be text or a mrsearch_jax.data.Question, not {each!r:.100}")
        questions.append(Question("", each.strip(), ()) if isinstance(each, str) else each)
        if not questions[-1].question.strip():
            raise UserError("the question is empty")
    return questions


def find_run(model: str) -> tuple[Workdir, int] | None:
    """The workdir and the step that `model` names, if it does. A malformed address of a hosted model is refused."""
    if is_hosted(model):
        parse_address(model)
        return None
    return Workdir.find_checkpoint(model)


def own_index(config: ConfigDict, model: str) -> tuple[ConfigDict, Path | None]:
    """If the model's run has indexed the config's corpus already: the config without it, and that index's home."""
    if checkpoint := find_run(model):
        trained, home = checkpoint[0].config(), index_home(checkpoint[0].path)
        same = config.data.corpus in ("", trained.data.corpus) and not config.search
        if config.data.corpus == CORPUS:
            same &= all(as_json(config)[name] == as_json(trained)[name] for name in ("world", "options"))
        if same and (home / "index").exists():
            return make_config(config.to_dict(), {"data.corpus": ""}), home
    return config, None


def _rollouts(cast: RolloutSpec, questions: Sequence[Question], samples: int) -> Groups:
    return [[rollout(cast, question) for _ in range(samples)] for question in questions]


def _is_judged(cast: RolloutSpec) -> bool:
    return cast.reward is not None and isinstance(cast.reward.value, Judge)


def _scores(task: Task, cast: RolloutSpec, played: Sequence[Trajectory], intervals: bool) -> dict[str, Any]:
    scores = evaluation_scores(played, cast.settings.episodes, task.config.eval_samples, intervals)
    if task.reports_reward():
        scores |= {"reward": sum(t.episodes[-1].reward for t in played) / len(played), **signal_means(played)}
    if _is_judged(cast):
        verdicts_Q = np.reshape([final_verdict(t) for t in played], (-1, task.config.eval_samples)).mean(axis=1)
        scores[JUDGE] = float(verdicts_Q.mean())
        scores |= {f"{JUDGE}_interval": bootstrap_interval(verdicts_Q)} if intervals else {}
    return scores


def held_out_metrics(
    cast: RolloutSpec,
    sampler: Sampler,
    task: Task,
    models: Mapping[str, Decoder],
    datasets: Mapping[str, Sequence[Question]],
) -> tuple[dict[str, float], list[Trajectory]]:
    """During training. `eval/em` and the like are means over data sets, as in the paper's tables."""
    metrics, trajectories = dict[str, float](), []
    for name, questions in datasets.items():
        total = len(questions) * task.config.eval_samples
        with progress.bar(f"evaluating {name}", total, stride=multihost.count()) as advance:
            groups = _rollouts(cast, questions, task.config.eval_samples)
            trajectories += (played := all_results(sampler.run(models, groups, advance)))
        scores = _scores(task, cast, played, intervals=False)
        figures = {key: value for key, value in scores.items() if key.partition("/")[0] in _FOLLOWED}
        figures |= {f"em_episode_{n}": em for n, em in enumerate(scores["em_by_episode"], 1)}
        for key, value in figures.items():
            metrics[f"eval/{key}"] = metrics.get(f"eval/{key}", 0.0) + value / len(datasets)
        metrics[f"eval/{name}/em"] = scores["em"]
    return metrics, trajectories


def evaluate(config: ConfigDict, model: str, folder: PathLike, limit: int = 0) -> dict[str, Any]:
    """Keeps its finished parts until the end, and takes them up again if nothing that they depend on has changed."""
    out, corpus = reachable(folder), config.data.corpus
    config, home = own_index(config, model)
    if home and (checkpoint := Workdir.find_checkpoint(model)):
        corpus = checkpoint[0].read()["config"]["data"]["corpus"]
    task = make_task(config)
    if not (datasets := task.held_out(limit)):
        raise UserError("there is nothing to evaluate: name your questions with --config.data.eval=FILE")
    check_same_job(config, datasets)
    multihost.on_first(lambda: _check_writable(out))
    with task.opened(home or index_home(out)) as retrieval:
        examinee = make_examinee(task, model)
        multihost.check_same({"model": model, "checkpoint": examinee.step, "retrieval": retrieval})
        if config.reward == JUDGE and not task.reports_reward():
            progress.note("The judge is not asked: to report it beside EM, add --config.eval_reward=true.")
        examinee.load([question for questions in datasets.values() for question in questions])
        settings = _settings(task, examinee, model) | {"retrieval": retrieval, "corpus": corpus, "limit": limit}
        meaning = repr((settings, task.reports_reward(), config.search_options.to_dict(), datasets))
        parts = out / f"unfinished-{hashlib.sha256(meaning.encode()).hexdigest()[:16]}"
        trajectories = dict(_play_in_parts(examinee, config.eval_samples, datasets, parts))
    scores = {name: _scores(task, examinee.cast, played, intervals=True) for name, played in trajectories.items()}
    results = {"format": RESULTS_FORMAT, "datasets": scores, "settings": settings}

    def write() -> None:
        lines = "".join(json_lines(played, dataset=name) for name, played in trajectories.items())
        write_together({out / "trajectories.jsonl": lines, out / "results.json": json.dumps(results, indent=2) + "\n"})
        parts.rmtree()

    multihost.on_first(write)
    return results


def _check_writable(folder: epath.Path) -> None:
    """Before the work, and not after it."""
    write_atomically(folder / ".writable", "")
    (folder / ".writable").unlink()


def _play_in_parts(
    examinee: Examinee, samples: int, datasets: Mapping[str, Sequence[Question]], folder: epath.Path
) -> Iterator[tuple[str, list[Trajectory]]]:
    size = -(-_WAVES * examinee.at_once // samples)
    for number, (name, questions) in enumerate(datasets.items()):
        if done := multihost.on_first(functools.partial(_read_parts, folder, number)):
            progress.note(f"{name}: resuming after {len(done) // samples} questions.")
        with progress.bar(f"evaluating {name}", len(questions) * samples, len(done), multihost.count()) as advance:
            for first in range(len(done) // samples, len(questions), size):
                groups = _rollouts(examinee.cast, questions[first : first + size], samples)
                played = examinee.run(groups, advance, first * samples)
                if multihost.is_first():
                    write_atomically(folder / f"{number}-{len(done)}.jsonl", json_lines(played))
                done += played
        yield name, done


def _read_parts(folder: epath.Path, dataset: int) -> list[Trajectory]:
    """A part is named after its data set's number and its first trajectory's."""
    done: list[Trajectory] = []
    while (part := folder / f"{dataset}-{len(done)}.jsonl").exists():
        done += [trajectory for _, trajectory in read_trajectories(part)]
    return done


def _settings(task: Task, examinee: Examinee, name: str) -> dict[str, Any]:
    """What a score depends on."""
    config, cast = as_json(task.config), examinee.cast
    parts = {"agent": cast.agent, "reward": cast.reward} | {name: tool.part for name, tool in cast.tools.items()}
    return task.settings() | {
        "model": name,
        "checkpoint": examinee.step,
        **examinee.settings(),
        **({JUDGE: config[JUDGE]} if _is_judged(cast) else {}),
        "episodes": cast.settings.episodes,
        "samples": config["eval_samples"],
        "agreement": config["eval_agreement"],
        "decoding": config["eval_sampling"],
        "code": {name: part.digest for name, part in parts.items() if part and part.digest},
        **{
            name: config[name]
            for name in ("agent", "chat", "options", "context_tokens", "seed", "deterministic", "reward")
        },
    }
