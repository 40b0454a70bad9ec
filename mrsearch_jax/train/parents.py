"""What a fork takes from the run that it continues: a trainer in this process, or a stored checkpoint."""

import abc
from collections.abc import Hashable, Mapping
from typing import Any

import jax

from mrsearch_jax.config.fields import SPECS, Config, flatten, freeze
from mrsearch_jax.config.saving import as_json, from_json, is_code
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.sharding import shardings_of
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.paths import Scratch
from mrsearch_jax.schema import MODEL
from mrsearch_jax.step.compiled_step import CompiledStep
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.formats import read_metrics
from mrsearch_jax.workdir.journal import Journal, Past
from mrsearch_jax.workdir.models import Model
from mrsearch_jax.workdir.outcomes import read_outcomes


class Parent(abc.ABC):
    config: Config
    past: Past
    part_states: str = ""  # as a checkpoint stores them
    scratch: Mapping[Hashable, Scratch] = {}  # by corpus, the folder of an index that has no workdir
    lacks_base: bool  # its checkpoints leave out the frozen weights, which are those of `config.model`

    @abc.abstractmethod
    def model_under(self, config: Config, words: list[str], index_numbers: int) -> Model:
        """Returns its model, with the mesh and the kernels of the fork's config."""

    @abc.abstractmethod
    def has(self, name: str) -> bool:
        """Returns whether its state has the model of this name, such as "critic"."""

    @abc.abstractmethod
    def copy_of(self, like: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a copy of the models of its state that `like` names, with the shardings of `like`."""

    @abc.abstractmethod
    def merged_policy(self, like: Decoder) -> Decoder:
        """Returns a copy of its policy, with any adapters merged into the weights."""

    def check(self, config: Config) -> None:
        before = dict(flatten(as_json(self.config)))
        for name, value in flatten(as_json(config)):
            is_moved_code = name in SPECS and is_code(name, value) and is_code(name, before[name])
            if name in SPECS and SPECS[name].affects & MODEL and value != before[name] and not is_moved_code:
                raise UserError(f"a fork copies the model as it is, so it cannot change config.{name}: start a new run")

    def hand_over(self, step: CompiledStep) -> bool:
        """Gives `step` its state. A model that this run lacks, or holds in another form, starts from its policy.

        Returns whether the fork's checkpoints may leave out the frozen weights too.
        """
        config = step.sampler.config
        like = step.abstract_state
        same = {name: like[name] for name in like if self.has(name) and _form(self.config, name) == _form(config, name)}
        step.state = {}
        if len(same) < len(like):
            step.start_from(self.merged_policy(step.abstract_policy))
        step.state |= self.copy_of(same)
        step.steps_done = self.past.step
        # The seed makes the weights of the tiny model.
        return self.lacks_base and like.keys() - {"critic"} <= same.keys() and config.seed == self.config.seed


def _form(config: Config, model: str) -> tuple[Any, ...]:
    """Returns the fields that shape a model and its optimiser's state."""
    optimizer = as_json(config)["optimizer"]["name"].rpartition(":")[2]
    lora = (config.lora.rank, config.lora.rank and config.lora.alpha)
    return {"policy": (optimizer, lora), "critic": (optimizer,), "reference": ()}[model]


class LiveParent(Parent):
    def __init__(
        self, config: Config, model: Model, step: CompiledStep, journal: Journal, scratch: Mapping[Hashable, Scratch]
    ) -> None:
        self.config = config
        self.past = journal.past()._replace(step=step.steps_done or 0)
        self.scratch = scratch
        self.lacks_base = journal.lacks_base
        self._model = model
        self._step = step

    def model_under(self, config: Config, words: list[str], index_numbers: int) -> Model:
        return self._model.under(config, index_numbers)

    def has(self, name: str) -> bool:
        return name in self._step.state

    def copy_of(self, like: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _copy(self._step.state[name], like[name]) for name in like}

    def merged_policy(self, like: Decoder) -> Decoder:
        return _copy(jax.jit(Decoder.merged)(self._step.state["policy"].weights), like)


def _copy(tree: Any, like: Any) -> Any:
    """`like` may have another mesh or other kernels, which are part of a model's tree."""
    leaves = jax.device_put(jax.tree.leaves(tree), jax.tree.leaves(shardings_of(like)), may_alias=False)
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


class StoredParent(Parent):
    def __init__(self, workdir: Workdir, step: int) -> None:
        run = workdir.read()
        config = freeze(from_json(run["config"]))
        rows = [row for row in multihost.on_first(lambda: read_metrics(workdir.path)[0]) if row["step"] <= step]
        has_outcomes = config.data.curriculum
        outcomes = multihost.on_first(lambda: read_outcomes(workdir.path, step)) if has_outcomes else []
        self.config = config
        self.past = Past(run, str(workdir.path), step, rows, outcomes)
        self.part_states = workdir.checkpoints.parts(step)
        self._workdir = workdir

    def model_under(self, config: Config, words: list[str], index_numbers: int) -> Model:
        name = f"{self._workdir.path}/checkpoints/{self.past.step}"
        self._model = Model(name, config, words, index_numbers, training=True)
        self.lacks_base = self._model.lacks_base()
        return self._model

    def has(self, name: str) -> bool:
        is_in_the_base = self.lacks_base and name in ("policy", "reference")
        return is_in_the_base or self._workdir.checkpoints.holds(self.past.step, name)

    def copy_of(self, like: Mapping[str, Any]) -> dict[str, Any]:
        return self._model.restore(dict(like)) if like else {}

    def merged_policy(self, like: Decoder) -> Decoder:
        return self._model.load()
