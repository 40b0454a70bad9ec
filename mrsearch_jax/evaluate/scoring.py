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
from mrsearch_jax.workdir.scores import (
    evaluation_scores,
    mean_over_datasets,
    reward_scores,
    score_interval,
    without_tool_failures,
)

_FOLLOWED = ("em", "f1", "searches", "invalid_share", "overflow_share", "reward", "signal", JUDGE)  # during training
_MOST_LEFT_OUT = 0.5  # if tools fail on more than this share of the questions, the others are no fair sample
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


def _scores(task: Task, spec: RolloutSpec, trajectories: Sequence[Trajectory], intervals: bool) -> dict[str, Any]:
    """Returns the scores of a data set, without the questions on which a tool failed."""
    samples = task.config.eval_samples
    played = without_tool_failures(trajectories, samples)
    scores: dict[str, Any] = {"count": 0}
    if played:
        scores = evaluation_scores(played, spec.settings.episodes, samples, intervals)
    if len(played) < len(trajectories):
        scores["left_out"] = (len(trajectories) - len(played)) // samples
    if not played:
        return scores
    if task.reports_reward():
        scores |= reward_scores(played, spec.settings.episodes, samples, intervals) | signal_means(played)
    if _is_judged(spec):
        verdicts_Q = np.reshape([final_verdict(t) for t in played], (-1, samples)).mean(axis=1)
        scores[JUDGE] = float(verdicts_Q.mean())
        scores |= {f"{JUDGE}_interval": score_interval(verdicts_Q)} if intervals else {}
    return scores


def _tool_trouble(name: str, played: Sequence[Trajectory], samples: int) -> str:
    """Returns why these trajectories of the data set `name` cannot be scored, or "" if they can."""
    questions = len(played) // samples
    left_out = questions - len(without_tool_failures(played, samples)) // samples
    if left_out <= _MOST_LEFT_OUT * questions:
        return ""
    tools = sorted({tool for each in played for tool, (_, failures) in each.tool_runs.items() if failures})
    return (
        f"the tool {' or '.join(tools)} failed on {left_out} of {questions} questions of {name}, so a score would mean "
        "nothing. Mend the tool, or give it @declare(retries=...) if it is safe to repeat"
    )


def held_out_metrics(
    spec: RolloutSpec,
    sampler: Sampler,
    task: Task,
    models: Mapping[str, Decoder],
    datasets: Mapping[str, Sequence[Question]],
) -> tuple[dict[str, float], list[Trajectory]]:
    """Returns a training run's scores and their trajectories. `eval/em` and the like are means over data sets."""
    samples = task.config.eval_samples
    by_dataset = {}
    for name, questions in datasets.items():
        with progress.bar(f"evaluating {name}", len(questions) * samples, stride=multihost.count()) as advance:
            by_dataset[name] = sampler.run(models, _rollouts(spec, questions, samples), advance).all_results()
    trajectories = [trajectory for played in by_dataset.values() for trajectory in played]
    metrics: dict[str, float] = {}
    if left_out := len(trajectories) - len(without_tool_failures(trajectories, samples)):
        metrics["eval/left_out_share"] = left_out / len(trajectories)

    values = defaultdict[str, list[float]](list)
    for name, played in by_dataset.items():
        if trouble := _tool_trouble(name, played, samples):  # a mean over the other data sets would not compare
            progress.warn(f"this evaluation has no scores: {trouble}")
            return metrics, trajectories
        for key, value in _followed(name, _scores(task, spec, played, intervals=False)).items():
            values[f"eval/{key}"].append(value)
    # A data set may lack a figure, such as a signal.
    return {key: sum(each) / len(each) for key, each in values.items()} | metrics, trajectories


def _followed(dataset: str, scores: Mapping[str, Any]) -> dict[str, float]:
    """Returns those of a data set's scores that a training run logs."""
    figures = {key: value for key, value in scores.items() if key.partition("/")[0] in _FOLLOWED}
    for name in ("em", "reward"):
        figures |= {f"{name}_episode_{n}": each for n, each in enumerate(scores.get(f"{name}_by_episode", ()), 1)}
    own = ["em"] if "em" in scores and "gold_count" not in scores else ["em", "gold_count", "reward"]
    if "left_out" in scores:
        own.append("count")
    return figures | {f"{dataset}/{name}": scores[name] for name in own if name in scores}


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
    if not (datasets := task.held_out(limit)):
        raise UserError("there is nothing to evaluate: name your questions with --config.data.eval=FILE")
    code = _code_of(task)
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
                # The part is not stored, so that it is played again. A short last one is not judged by itself.
                if trouble := _tool_trouble(name, (done + played)[-size * samples :], samples):
                    multihost.raise_together(UserError(trouble))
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
