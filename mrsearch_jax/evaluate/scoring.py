"""Evaluation: the training step's engine and agents, without the update."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from mrsearch_jax.agents.player import rollout
from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.code import Code, users_values
from mrsearch_jax.config.contents import json_digest
from mrsearch_jax.config.fields import AnyConfig, Config, flatten, spec_of
from mrsearch_jax.config.loading import changed
from mrsearch_jax.config.saving import as_json, from_json
from mrsearch_jax.data import Question
from mrsearch_jax.data.layouts import is_tfds, split_source
from mrsearch_jax.data.metadata import grouping
from mrsearch_jax.endpoints.judge import JUDGE, Judge, final_verdict
from mrsearch_jax.endpoints.options import is_hosted, parse_address
from mrsearch_jax.errors import UserError
from mrsearch_jax.evaluate import results_folder
from mrsearch_jax.evaluate.eval_model import EvalModel, make_eval_model
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.runtime.paths import PathLike, index_home, reachable, write_atomically
from mrsearch_jax.runtime.redaction import redacted
from mrsearch_jax.schema import EVALUATION, SPEED, WEIGHTS
from mrsearch_jax.search.building import is_index_of
from mrsearch_jax.step.rollouts import Groups
from mrsearch_jax.step.sampler import Sampler
from mrsearch_jax.tasks import make_task
from mrsearch_jax.tasks.task import Task
from mrsearch_jax.tasks.world import CORPUS
from mrsearch_jax.workdir.diagnostics import signal_means
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.formats import (
    RESULTS_FORMAT,
    json_lines,
    metadata_digest,
    questions_digest,
    read_trajectories,
)
from mrsearch_jax.workdir.scores import evaluation_scores, mean_over_datasets, score_interval

_FOLLOWED = ("em", "f1", "searches", "invalid_share", "overflow_share", "reward", "signal", JUDGE)  # during training
_WAVES = 16  # a part of an evaluation, the most that an interruption loses, fills every slot so many times


def check_same_job(config: Config, held_out: Mapping[str, Sequence[Question]]) -> None:
    if multihost.count() > 1:
        # A host may have its own copy of a file, and its own search server: questions are compared by content.
        fields = {
            f"config.{name}": value
            for name, value in flatten(as_json(config))
            if not (spec_of(name).file and (spec_of(name).recorded or spec_of(name).affects == SPEED))
        }
        multihost.check_same(fields | {"held-out questions": list(map(questions_digest, held_out.values()))})


def as_questions(given: Any) -> list[Question]:
    """Returns a list of the one or several questions that are given, each as a `Question` or as its text."""
    questions = []
    for each in [given] if isinstance(given, str | Question) else given:
        if not isinstance(each, str | Question):
            raise UserError(f"a question must be text or a mrsearch_jax.data.Question, not {each!r:.100}")
        questions.append(Question("", each.strip(), ()) if isinstance(each, str) else each)
        if not questions[-1].question.strip():
            raise UserError("the question is empty")
    return questions


def find_run(model: str) -> tuple[Workdir, int] | None:
    """Returns the workdir and the step that `model` names, if it does. It refuses a malformed hosted model."""
    if is_hosted(model):
        parse_address(model)
        return None
    return Workdir.find_checkpoint(model)


def own_index(config: Config, model: str) -> tuple[Config, Path | None]:
    """Returns the config without its corpus, and the home of the index, if the model's run has indexed it already."""
    if config.search or not (checkpoint := find_run(model)):
        return config, None
    trained = from_json(checkpoint[0].read()["config"])
    home = index_home(checkpoint[0].path)
    corpus = config.data.corpus
    place = split_source(corpus)[0]
    if not (home / "index").exists() or config.search_options.encoder not in ("", trained.search_options.encoder):
        return config, None
    if corpus == CORPUS:
        same = corpus == trained.data.corpus and all(
            as_json(config)[name] == as_json(trained)[name] for name in ("world", "options")
        )
    elif corpus and (is_tfds(place) or reachable(place).exists()):
        same = is_index_of(corpus, home / "index")
    else:  # the index outlasts the file
        same = corpus in ("", trained.data.corpus)
    return (changed(config, {"data.corpus": ""}), home) if same else (config, None)


def _rollouts(spec: RolloutSpec, questions: Sequence[Question], samples: int) -> Groups:
    return [[rollout(spec, question) for _ in range(samples)] for question in questions]


def _is_judged(spec: RolloutSpec) -> bool:
    return spec.reward is not None and isinstance(spec.reward.value, Judge)


def _scores(task: Task, spec: RolloutSpec, played: Sequence[Trajectory], intervals: bool) -> dict[str, Any]:
    scores = evaluation_scores(played, spec.settings.episodes, task.config.eval_samples, intervals)
    if task.reports_reward():
        scores |= {"reward": sum(t.episodes[-1].reward for t in played) / len(played), **signal_means(played)}
    if _is_judged(spec):
        verdicts_Q = np.reshape([final_verdict(t) for t in played], (-1, task.config.eval_samples)).mean(axis=1)
        scores[JUDGE] = float(verdicts_Q.mean())
        scores |= {f"{JUDGE}_interval": score_interval(verdicts_Q)} if intervals else {}
    return scores


def held_out_metrics(
    spec: RolloutSpec,
    sampler: Sampler,
    task: Task,
    models: Mapping[str, Decoder],
    datasets: Mapping[str, Sequence[Question]],
) -> tuple[dict[str, float], list[Trajectory]]:
    """Returns a training run's scores and their trajectories. `eval/em` and the like are means over data sets."""
    values = defaultdict[str, list[float]](list)
    trajectories = []
    for name, questions in datasets.items():
        total = len(questions) * task.config.eval_samples
        with progress.bar(f"evaluating {name}", total, stride=multihost.count()) as advance:
            groups = _rollouts(spec, questions, task.config.eval_samples)
            played = sampler.run(models, groups, advance).all_results()
        trajectories += played
        scores = _scores(task, spec, played, intervals=False)
        figures = {key: value for key, value in scores.items() if key.partition("/")[0] in _FOLLOWED}
        figures |= {f"em_episode_{n}": em for n, em in enumerate(scores["em_by_episode"], 1)}
        for key, value in (figures | {f"{name}/em": scores["em"]}).items():
            values[f"eval/{key}"].append(value)
    return {key: sum(each) / len(each) for key, each in values.items()}, trajectories  # a data set may lack a signal


def evaluate(
    config: AnyConfig, model: str, folder: PathLike, limit: int = 0, reuse: bool = False, by: Sequence[str] = ()
) -> dict[str, Any]:
    """Scores `model` on `config.data.eval`, and returns what it writes to results.json in `folder`.

    It keeps its finished parts until the end, and takes them up again if nothing that they depend on has changed. With
    `reuse`, the same goes for a finished evaluation. Scores are also broken down by each column of metadata in `by`.
    """
    out = reachable(folder)
    corpus = config.data.corpus
    config, home = own_index(changed(config), model)
    if home and (checkpoint := Workdir.find_checkpoint(model)):
        corpus = corpus or checkpoint[0].read()["config"]["data"]["corpus"]
    task = make_task(config)
    code = _code_of(task)
    if not (datasets := task.held_out(limit)):
        raise UserError("there is nothing to evaluate: name your questions with --config.data.eval=FILE")
    check_same_job(config, datasets)
    groupings = {field: grouping(field, [q for questions in datasets.values() for q in questions]) for field in by}
    earlier = multihost.on_first(lambda: results_folder.earlier_results(out))
    with task.opened(home or index_home(out)) as retrieval:
        eval_model = make_eval_model(task, model)
        multihost.check_same({"model": model, "checkpoint": eval_model.step, "retrieval": retrieval})
        if config.reward == JUDGE and not task.reports_reward():
            progress.note("The judge is not asked: to report it beside EM, add --config.eval_reward=true.")
        eval_model.load([question for questions in datasets.values() for question in questions])
        settings = _settings(task, eval_model, model, code) | {"retrieval": retrieval, "corpus": corpus, "limit": limit}
        made_from = multihost.on_first(lambda: _made_from(task, settings, datasets))
        if earlier:
            if reuse and earlier.get("made_from") == made_from and not code.differences(_code_in(earlier)):
                return earlier
            results_folder.check_same_model(earlier["settings"], settings, out)
        parts = out / f"unfinished-{made_from}"
        if not config.allow_code_change:
            multihost.on_first(lambda: _drop_parts_of_other_code(parts, code))
        trajectories = dict(_play_in_parts(eval_model, config.eval_samples, datasets, parts, code))
    scores = {name: _scores(task, eval_model.spec, played, intervals=True) for name, played in trajectories.items()}
    results = {"format": RESULTS_FORMAT, "datasets": scores, "mean": mean_over_datasets(scores)}
    if by:
        results["by"] = {
            field: {name: _by_value(task, eval_model.spec, played, value_of) for name, played in trajectories.items()}
            for field, value_of in groupings.items()
        }
    record = code.with_late_imports().record()
    results |= {"settings": redacted(settings), "made_from": made_from}
    results |= {key: record[key] for key in ("software", "code_files")}

    def write() -> None:
        results_folder.write(out, results, trajectories)
        parts.rmtree()

    multihost.on_first(write)
    return results


def _by_value(
    task: Task, spec: RolloutSpec, played: Sequence[Trajectory], value_of: Callable[[Question], str]
) -> dict[str, dict[str, Any]]:
    groups = defaultdict(list)
    for trajectory in played:
        groups[value_of(trajectory.question)].append(trajectory)
    return {value: _scores(task, spec, groups[value], intervals=True) for value in sorted(groups)}


def _made_from(task: Task, settings: Mapping[str, Any], datasets: Mapping[str, Sequence[Question]]) -> str:
    """Returns a digest of the weights, the config, the parts, the questions and the index that the scores came from."""
    fields = {name: value for name, value in flatten(as_json(task.config)) if spec_of(name).affects & EVALUATION}
    found = {name: settings[name] for name in ("weights", "dtype", "code", "episodes", "retrieval", "deterministic")}
    found |= {"hosted": is_hosted(settings["model"]) and settings["model"], "reward": task.reports_reward()}
    metadata = [metadata_digest(questions) for questions in datasets.values()]
    return json_digest([fields, found, repr(datasets), metadata, task.retriever and task.retriever.contents])


def _play_in_parts(
    eval_model: EvalModel, samples: int, datasets: Mapping[str, Sequence[Question]], folder: epath.Path, code: Code
) -> Iterator[tuple[str, list[Trajectory]]]:
    size = -(-_WAVES * eval_model.at_once // samples)
    for number, (name, questions) in enumerate(datasets.items()):
        if done := multihost.on_first(functools.partial(_read_parts, folder, number)):
            progress.note(f"{name}: resuming after {len(done) // samples} questions.")
        with progress.bar(f"evaluating {name}", len(questions) * samples, len(done), multihost.count()) as advance:
            for first in range(len(done) // samples, len(questions), size):
                groups = _rollouts(eval_model.spec, questions[first : first + size], samples)
                played = eval_model.run(groups, advance, first * samples)
                if multihost.is_first():
                    write_atomically(folder / "code.json", json.dumps(code.with_late_imports().record()))
                    write_atomically(folder / f"{number}-{len(done)}.jsonl", json_lines(played))
                done += played
        yield name, done


def _read_parts(folder: epath.Path, dataset: int) -> list[Trajectory]:
    """Returns the trajectories so far. A part is named after its data set's number and its first trajectory's."""
    done: list[Trajectory] = []
    while (part := folder / f"{dataset}-{len(done)}.jsonl").exists():
        done += [trajectory for _, trajectory in read_trajectories(part)]
    return done


def _drop_parts_of_other_code(folder: epath.Path, code: Code) -> None:
    file = folder / "code.json"
    if file.exists() and (differences := code.differences(json.loads(file.read_bytes()))):
        progress.warn(f"the unfinished evaluation begins again, because this has changed: {'; '.join(differences)}")
        folder.rmtree()


def _code_of(task: Task) -> Code:
    """Returns the code that an evaluation runs. A reward that it does not call need not even load."""
    config = task.config if task.reports_reward() else task.config.with_values({"reward": "em"})
    return Code.of(config, users_values(config, EVALUATION))


def _code_in(results: Mapping[str, Any]) -> dict[str, Any]:
    return {**results, "code": results["settings"].get("code", {})}


def _training_settings(model: str) -> dict[str, Any]:
    """Returns the fields that made a run's weights, each part of the user's with its digest. Other models have none."""
    run = checkpoint[0].read() if (checkpoint := find_run(model)) else {"config": {}}
    fields = flatten(as_json(from_json(run["config"]))) if checkpoint else ()
    return {name: value for name, value in fields if spec_of(name).affects & WEIGHTS} | {
        f"code of {field}": digest for field, digest in run.get("code", {}).items()
    }


def _settings(task: Task, eval_model: EvalModel, name: str, code: Code) -> dict[str, Any]:
    """Returns the `settings` of results.json, as docs/evaluation.md lays them out."""
    config = as_json(task.config)
    spec = eval_model.spec
    return task.settings() | {
        "model": name,
        "checkpoint": eval_model.step,
        **eval_model.settings(),
        **({JUDGE: config[JUDGE]} if _is_judged(spec) else {}),
        "episodes": spec.settings.episodes,
        "samples": config["eval_samples"],
        "agreement": config["eval_agreement"],
        "decoding": config["eval_sampling"],
        "code": code.record()["code"],
        "training": _training_settings(name),
        **{
            name: config[name]
            for name in ("agent", "chat", "options", "context_tokens", "seed", "deterministic", "reward")
        },
    }
