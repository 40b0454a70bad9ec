"""A model that is loaded once, and then answers questions with its agent and tools."""

import dataclasses
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self, overload

from ml_collections import ConfigDict

from mrsearch_jax.agents.player import fits, rollout
from mrsearch_jax.agents.trajectory import Trajectory, Watch
from mrsearch_jax.config.fields import SPECS, Config, flatten
from mrsearch_jax.config.loading import Overrides, changed, load_config, make_config, parse_flags
from mrsearch_jax.config.saving import as_json, from_json
from mrsearch_jax.data import Question
from mrsearch_jax.errors import UserError
from mrsearch_jax.evaluate.eval_model import make_eval_model
from mrsearch_jax.evaluate.scoring import as_questions, find_run, own_index
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.runtime.paths import PathLike, Scratch
from mrsearch_jax.schema import EVALUATION, WEIGHTS
from mrsearch_jax.tasks import make_task
from mrsearch_jax.workdir.folder import Workdir

_SLOTS = 16  # at most, unless more are asked for: every slot costs memory and time, even for a single question
_WITHOUT_GOLD = {"reward": "em", "eval_reward": False, "agent.reveal_outcome": False, "agent.stop_on_success": False}


def config_for(model: str, config: ConfigDict | str | None, overrides: Overrides = (), trust: bool = False) -> Config:
    """Returns the given config; else the model's own from training, on the devices here; else the defaults."""
    checkpoint = find_run(model)
    if config:
        given = changed(config if isinstance(config, ConfigDict) else load_config(config, overrides), overrides)
        if checkpoint:
            _warn_of_dropped_settings(checkpoint[0], given, overrides)
        return given
    if not checkpoint:
        return changed(Config(), overrides)
    stored = checkpoint[0].config(overrides, trust)
    return changed(changed(stored, {"mesh": Config().mesh.to_dict()}), overrides)


def _warn_of_dropped_settings(workdir: Workdir, given: Config, overrides: Overrides) -> None:
    """Names the settings of the agent that a run was trained with, and that the given config takes away."""
    trained = dict(flatten(as_json(from_json(workdir.read()["config"]))))
    named = dict(flatten(overrides) if isinstance(overrides, Mapping) else parse_flags(overrides))
    dropped = [
        f"{name} ({trained[name]!r:.60} in the run, {value!r:.60} here)"
        for name, value in flatten(as_json(given))
        if name in SPECS and name not in named and _shapes_the_agent(name) and trained[name] != value
    ]
    if dropped:
        progress.warn(
            f"the given config takes the place of the run's own, and changes {'; '.join(dropped)}. "
            "To keep the run's settings, give no config, and set single fields instead"
        )


def _shapes_the_agent(field: str) -> bool:
    affects = SPECS[field].affects
    is_private = SPECS[field].file or SPECS[field].sensitive
    return field == "episodes" or bool(affects & WEIGHTS and affects & EVALUATION and not is_private)


def load_policy(
    model: PathLike,
    changes: Overrides = (),
    *,
    config: ConfigDict | str | None = None,
    verbose: bool = False,
    trust: bool = False,
) -> "Policy":
    """Loads a workdir, one of its checkpoints, a Hugging Face folder, a hub id or URL#NAME. See docs/python.md.

    `trust` lets the config of somebody else's run pick code, secrets and addresses.
    """
    base = config_for(name := str(model), config, changes, trust)
    fitted = _WITHOUT_GOLD | {"engine.slots": min(base.engine.slots or _SLOTS, _SLOTS)}
    fitted |= {"mesh.data": 1} if multihost.count() == 1 else {}
    with progress.hidden(unless=verbose):
        return Policy(name, changed(base.with_values(fitted), changes))


class Policy:
    def __init__(self, model: str, config: Config) -> None:
        if config.env.name:
            raise UserError(f"only a search agent takes questions, and this config plays {config.env.name}: use `eval`")
        config, home = own_index(config, model)
        self.config = make_config(config.to_dict())
        self._scratch = Scratch()
        self._asked = 0
        self._lock = threading.Lock()
        with ExitStack() as stack:
            task = make_task(config)
            stack.enter_context(task.opened(home or self._scratch.path))
            self._eval_model = make_eval_model(task, model)
            self._eval_model.load()
            self._spec = dataclasses.replace(self._eval_model.spec, forgives_tools=False)  # there is no run to save
            self.chat = self._spec.chat
            self._close = weakref.finalize(self, stack.pop_all().close)

    @overload
    def ask(self, question: str | Question, watch: Watch | None = None) -> Trajectory: ...  # type: ignore[overload-overlap]

    @overload
    def ask(self, question: Iterable[str | Question], watch: Watch | None = None) -> list[Trajectory]: ...

    def ask(self, question: Any, watch: Watch | None = None) -> Trajectory | list[Trajectory]:
        """Returns a trajectory, or a list for several questions, which run as one batch. `watch` sees each call."""
        if not self._close.alive:
            raise UserError("this policy is closed")
        questions: Sequence[Question] = as_questions(question)
        single = isinstance(question, str | Question)
        if single and not fits(self._spec, questions[0]):
            raise UserError(f"config.context_tokens is {self.config.context_tokens}, but the prompt alone takes more")
        with self._lock:
            first = self._asked
            self._asked += len(questions)  # so that a sampled answer is drawn anew
            groups = [[rollout(self._spec, each, watch)] for each in questions]
            answers = self._eval_model.run(groups, lambda: None, first) if groups else []
        return answers[0] if single else answers

    def close(self) -> None:
        self._close()
        vars(self).pop("_eval_model", None)  # and with it the weights

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
