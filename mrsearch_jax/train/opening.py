"""Opening a run: its inputs, folder and model, and its first state, from a checkpoint, a parent or a warm start."""

import functools
from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path

import jax
from etils import epath

from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.config.checks import check_trainable
from mrsearch_jax.config.contents import json_digest
from mrsearch_jax.config.fields import Config, flatten, spec_of
from mrsearch_jax.config.saving import as_json
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.runtime.environment import check_accelerator_is_used
from mrsearch_jax.runtime.paths import PathLike, Scratch, index_home
from mrsearch_jax.runtime.stopping import protected
from mrsearch_jax.schema import MODEL, WARM_START
from mrsearch_jax.step.compiled_step import CompiledStep, needs_reference
from mrsearch_jax.step.sampler import Sampler
from mrsearch_jax.tasks.task import Purpose, Task
from mrsearch_jax.train.inputs import read_inputs
from mrsearch_jax.train.parents import Parent
from mrsearch_jax.train.part_states import PartStates
from mrsearch_jax.train.warm_start import WarmStart
from mrsearch_jax.workdir import folder
from mrsearch_jax.workdir.journal import Journal
from mrsearch_jax.workdir.models import Model
from mrsearch_jax.workdir.without_base import weights_digest


class OpenRun:
    """All that a `Trainer` works with. The folder and the retriever stay open for as long as `stack` does."""

    def __init__(self, config: Config, workdir: PathLike | None, stack: ExitStack, parent: Parent | None) -> None:
        check_trainable(config)
        check_accelerator_is_used(jax.default_backend(), jax.config.values["jax_platforms"])
        if parent:
            parent.check(config)
        self._config = config
        inputs = read_inputs(config)
        self._inputs = inputs
        self.task = inputs.task
        self.questions = inputs.questions
        self.curriculum = inputs.curriculum
        self.held_out = inputs.held_out
        self.users_values = inputs.users_values
        self.part_states = PartStates(inputs.users_values)

        self.journal = Journal(config, workdir, inputs.identity, stack)
        self.journal.part_states = self.part_states.dumps
        resumed = self.journal.workdir if self.journal.saved is not None else None
        if parent and resumed:
            raise UserError(f"{workdir} holds a run already: a fork needs a new workdir")
        self.scratch: dict[Hashable, Scratch] = {}  # a folder is removed with the last trainer that has it
        retrieval = stack.enter_context(self.task.opened(self._index_home(parent)))

        words = self.task.vocabulary()
        if parent:
            self.model = parent.model_under(config, words, self.task.index_numbers())
        else:
            name = str(resumed.path) if resumed else config.model
            self.model = Model(name, config, words, self.task.index_numbers(), training=True)
        self.spec, sampler = self._agent_for("training")
        self.task.check_room(self.model.chat, self.questions, most_too_long=0.5)
        self.step = self._make_step(sampler)
        if resumed and not inputs.traced_parts.all_built_in:
            self._check_steps(multihost.on_first(resumed.read)["config"]["steps"])

        found = retrieval_inputs(self.task, retrieval)
        if reference := self.step.frozen.get("reference"):
            found["the weights of reference_model"] = weights_digest(reference)
        facts = {"stops": sampler.layout.stops, "tools": self.spec.tool_schemas}  # for an export's model card
        self.journal.begin(found, facts, parent.past if parent else None)
        logged = {name for row in self.journal.rows for name in row}
        sampler.signals_seen |= {name.removeprefix("signal/") for name in logged if name.startswith("signal/")}
        if resumed:
            self._resume(resumed)
        else:
            self._start(parent, found)

    def _index_home(self, parent: Parent | None) -> Path:
        """Returns the workdir, or else a scratch folder, which a fork shares if it indexes the same passages."""
        if self.journal.workdir:
            return index_home(self.journal.workdir.path)
        corpus = self.task.corpus_key()
        self.scratch[corpus] = (parent and parent.scratch.get(corpus)) or Scratch()
        return self.scratch[corpus].path

    def _agent_for(self, purpose: Purpose) -> tuple[RolloutSpec, Sampler]:
        spec = self.task.rollout_spec(self.model.chat, purpose)
        return spec, Sampler.for_agent(
            self.model.config, self.model.mesh, spec, self.model.abstract.backend.is_recurrent
        )

    @functools.cached_property
    def evaluation_agent(self) -> tuple[RolloutSpec, Sampler]:
        return self._agent_for("evaluation")

    def _make_step(self, sampler: Sampler) -> CompiledStep:
        config = self._config
        parts = self._inputs.traced_parts
        has_own_reference = config.reference_model and needs_reference(config, parts, self.spec.scores)
        reference = self.model.load_reference() if has_own_reference else None
        code_key = tuple(map(self._inputs.identity.code.parts.get, parts.by_field))
        return CompiledStep(sampler, self.model.abstract, parts, reference, code_key)

    def _check_steps(self, stored: int) -> None:
        if stored != self._config.steps and self.step.program.uses_number("steps"):
            raise UserError(
                f"your schedule, or another traced part, reads config.steps, so the run of {stored} steps cannot go on "
                f"as one of {self._config.steps}. Use a new workdir"
            )

    def _resume(self, workdir: folder.Workdir) -> None:
        saved = self.journal.saved
        assert saved is not None
        progress.note(f"Resuming after step {saved}.")
        like = self.step.abstract_state
        optimizers = {name: learner._replace(weights=None) for name, learner in like.items()}
        if self.step.parts.by_field["optimizer.name"].built_in or workdir.checkpoints.fits(saved, optimizers):
            self.step.state = self.model.restore(like, saved)
        else:  # it has been edited, or is from before format 5 and saw the layers stacked
            progress.warn("the checkpoint has a state of another form for config.optimizer.name, which starts afresh")
            weights = self.model.restore({name: each._replace(optimizer=()) for name, each in like.items()}, saved)
            self.step.start_optimizers(weights)
        self.step.steps_done = saved
        self.journal.lacks_base = self.model.lacks_base(saved)
        self.part_states.loads(workdir.checkpoints.parts(saved))

    def _start(self, parent: Parent | None, found: dict[str, str]) -> None:
        if parent:
            self.journal.lacks_base = parent.hand_over(self.step)
            self.part_states.loads(parent.part_states)
        else:
            self.step.start_from(self._starting_policy(found))
        if workdir := self.journal.workdir:
            protected(lambda: self._save_first(workdir))

    def _starting_policy(self, found: dict[str, str]) -> Decoder:
        if not self._config.warm_start.steps:
            return self.model.load()
        return WarmStart(self.task, self.model, self.questions, self._warm_start_folder(found)).run()

    def _warm_start_folder(self, found: dict[str, str]) -> epath.Path | None:
        """Returns a folder that is named after all that the warm start reads, so that only the same one resumes."""
        if not self.journal.workdir:
            return None
        identity = self._inputs.identity
        fields = {name: v for name, v in flatten(as_json(self._config)) if spec_of(name).affects & (MODEL | WARM_START)}
        code = {field: each.value for field, each in identity.code.parts.items() if field in fields}
        files = {name: file.record()["syntax"] for name, file in identity.code.files.items() if code}
        name = json_digest([fields, code, files, identity.inputs, found, self._config.eval_episodes])
        return self.journal.workdir.path / folder.WARM_START / multihost.gather(name)[0]

    def _save_first(self, workdir: folder.Workdir) -> None:
        multihost.on_first(lambda: workdir.save_card(self.model.card))
        options_read = sorted(set().union(*multihost.gather(self.task.options.names_read())))
        if multihost.is_first():
            workdir.update({"options_read": options_read})
        self.journal.save(self.step.steps_done or 0, self.step.state)
        if multihost.is_first() and (unneeded := workdir.path / folder.WARM_START).exists():
            unneeded.rmtree()


def retrieval_inputs(task: Task, retrieval: str) -> dict[str, str]:
    """Returns what a run records of the retriever of an open task."""
    contents = task.retriever and task.retriever.contents
    return {"retrieval": retrieval} | ({"index": contents} if contents else {})
