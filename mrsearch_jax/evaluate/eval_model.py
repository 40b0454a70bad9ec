"""A model under test, with its agent: weights in the engine, or a hosted model."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.data import Question
from mrsearch_jax.endpoints.model import HostedModel
from mrsearch_jax.endpoints.options import is_hosted
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.stopping import protected
from mrsearch_jax.step.rollouts import Groups
from mrsearch_jax.step.sampler import Sampler
from mrsearch_jax.tasks.task import Task
from mrsearch_jax.workdir.models import Model
from mrsearch_jax.workdir.without_base import weights_digest


class EvalModel(abc.ABC):
    spec: RolloutSpec
    at_once: int  # rollouts
    step: int | None = None  # of its checkpoint

    @abc.abstractmethod
    def load(self, questions: Sequence[Question] = ()) -> None:
        """Gets ready for the first `run`. `questions` are those to come, if they are known."""

    @abc.abstractmethod
    def run(self, groups: Groups, on_finish: Callable[[], None], first: int) -> list[Trajectory]:
        """Returns the trajectories of all hosts. The rollouts are numbered from `first`."""

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """Returns its part of what a score depends on."""


def make_eval_model(task: Task, model: str) -> EvalModel:
    return _Hosted(task, model) if is_hosted(model) else _InEngine(task, model)


class _InEngine(EvalModel):
    def __init__(self, task: Task, model: str) -> None:
        self._task = task
        self._model = Model(model, task.config, task.vocabulary(), task.index_numbers())
        self.spec = task.rollout_spec(self._model.chat, "evaluation")
        is_recurrent = self._model.abstract.backend.is_recurrent
        self._sampler = Sampler.for_agent(self._model.config, self._model.mesh, self.spec, is_recurrent)
        self.at_once = self._sampler.layout.slots * self._sampler.mesh.shape["data"]
        self.step = self._model.checkpoint[1] if self._model.checkpoint else None
        self._models: dict[str, Decoder] = {}

    def load(self, questions: Sequence[Question] = ()) -> None:
        """Loads the policy and, if the agent or the reward scores with one, the reference of its training."""
        self._task.check_room(self._model.chat, questions, most_too_long=1)
        self._models["policy"] = self._model.load(merged=self._model.abstract.dtype == "float32")
        if "reference" in self.spec.scores:
            self._models["reference"] = self._model.load_reference()

    def run(self, groups: Groups, on_finish: Callable[[], None], first: int) -> list[Trajectory]:
        return protected(lambda: self._sampler.run(self._models, groups, on_finish, first)).all_results()

    def settings(self) -> dict[str, Any]:
        return {"weights": weights_digest(self._models["policy"]), "dtype": self._model.abstract.dtype}


class _Hosted(EvalModel):
    def __init__(self, task: Task, model: str) -> None:
        config = task.config
        if multihost.count() > 1:
            raise UserError("a hosted model needs no accelerators: evaluate it from one host")
        self._model = HostedModel(model, config.hosted, config.eval_sampling, config.chat.system, config.chat.thinking)
        self.spec = dataclasses.replace(task.rollout_spec(self._model.chat, "evaluation"), on_devices=None)
        self.at_once = self._model.concurrency
        if self.spec.scores:
            raise UserError("the agent or the reward uses play.score, and a hosted model cannot score a given text")

    def load(self, questions: Sequence[Question] = ()) -> None:
        self._model.questions = len(questions)

    def run(self, groups: Groups, on_finish: Callable[[], None], first: int) -> list[Trajectory]:
        return protected(functools.partial(self._model.run, [agent for group in groups for agent in group], on_finish))

    def settings(self) -> dict[str, Any]:
        return {"weights": "hosted", "dtype": "unknown"}
