"""The host's handle on the training step. It owns the state, because every call of the step donates it."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from mrsearch_jax.config.fields import Config
from mrsearch_jax.engine.host import Host
from mrsearch_jax.engine.scheduler import OnGroup
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.decoder import Decoder, make_critic
from mrsearch_jax.model.sharding import shardings_of, with_shardings
from mrsearch_jax.rl.update import Learner
from mrsearch_jax.runtime import multihost
from mrsearch_jax.step.parts import TracedParts
from mrsearch_jax.step.programs import Program, shared_program
from mrsearch_jax.step.rollouts import Groups, Rollouts
from mrsearch_jax.step.sampler import Sampler
from mrsearch_jax.step.train_step import State, train_step


def needs_reference(config: Config, parts: TracedParts, scores: tuple[str, ...]) -> bool:
    return parts.loss_needs_reference(config) or "reference" in scores


class CompiledStep:
    state: State

    def __init__(
        self,
        sampler: Sampler,
        abstract_policy: Decoder,
        parts: TracedParts,
        reference: Decoder | None = None,
        code_key: Hashable = (),
    ) -> None:
        """`reference` is that of `config.reference_model`, if it is needed. It may be abstract until the step runs.

        `code_key` tells apart users' traced parts that differ only in their own callbacks, such as a debug print.
        """
        config = sampler.config
        if config.questions_per_step % (shards := sampler.mesh.shape["data"]):
            raise UserError(f"config.questions_per_step must be a multiple of the {shards} data shards")
        self.sampler = sampler
        self.parts = parts
        self.abstract_policy = abstract_policy
        self.frozen = {"reference": reference} if reference else {}
        self.steps_done: int | None = 0  # None while a step runs, and after one that failed between two of its updates
        self.abstract_state = with_shardings(jax.eval_shape(self._initial_state, abstract_policy), sampler.mesh)
        self._code_key = code_key
        self._programs: dict[int, Program] = {}  # by the number of groups

    @property
    def models(self) -> dict[str, Decoder]:
        return {name: learner.weights for name, learner in self.state.items()} | self.frozen

    def start_from(self, policy: Decoder) -> None:
        """Makes a fresh state from `policy`, and takes over its memory."""
        shardings = shardings_of(self.abstract_state)
        self.state = jax.jit(self._initial_state, out_shardings=shardings, donate_argnums=0)(policy)

    def _initial_state(self, start: Decoder) -> State:
        config = self.sampler.config
        start = start.merged()
        models = {"policy": start}
        if config.lora.rank:
            models["policy"] = start.with_adapters(config.lora.rank, config.lora.alpha, nnx.Rngs(config.seed))
        if self.parts.has_critic:
            models["critic"] = make_critic(start)
        if needs_reference(config, self.parts, self.sampler.loop.scores) and not self.frozen:
            models["reference"] = jax.tree.map(jnp.copy, start)
        return self._with_optimizers(models)

    def start_optimizers(self, state: State) -> None:
        """Takes over the weights in `state`, and gives them fresh optimisers."""
        make = jax.jit(self._with_optimizers, out_shardings=shardings_of(self.abstract_state), donate_argnums=0)
        self.state = make({name: learner.weights for name, learner in state.items()})

    def _with_optimizers(self, models: dict[str, Decoder]) -> State:
        config = self.sampler.config
        optimizer = self.parts.optimizer(config.optimizer.learning_rate, config)
        return {
            name: Learner(model, () if name == "reference" else optimizer.init(model.trainable))
            for name, model in models.items()
        }

    @property
    def program(self) -> Program:
        return self.program_for(self.sampler.config.questions_per_step)

    def program_for(self, groups: int) -> Program:
        """Returns the step for a batch of so many groups."""
        if groups in self._programs:
            return self._programs[groups]
        # The program is shared with other trainers, so it must not hold this one.
        loop = self.sampler.loop
        mesh = self.sampler.mesh
        parts = self.parts
        policy = self.abstract_policy

        def step(host: Host, config: Config, *arguments: Any) -> Any:
            with policy.precision():
                return train_step(loop, parts, host, config, *arguments)

        labels = [part.label for part in parts.by_field.values()]
        frozen, learn = with_shardings((self.frozen, np.int32(0)), mesh)
        self._programs[groups] = shared_program(
            (loop, parts.max_calls, parts.branches, *labels, self._code_key),
            step,
            mesh,
            self.sampler.config.with_values({"questions_per_step": groups}),
            (self.abstract_state, frozen, self.sampler.abstract_inputs, learn),
            has_users_code=not parts.all_built_in,
            donate_argnums=1,
            compiler_options=policy.backend.compiler_options,
            out_shardings=(shardings_of(self.abstract_state), NamedSharding(mesh, P())),
        )
        return self._programs[groups]

    def __call__(
        self,
        step: int,
        groups: Groups,
        on_finish: Callable[[], None] = lambda: None,
        on_group: OnGroup = lambda _: None,
        learn: bool = True,
        batch: int = 0,
    ) -> tuple[Rollouts, dict[str, float]]:
        """Plays the agents in `groups`, and learns from them. Returns this host's rollouts, and all hosts' metrics.

        A `batch` above 0 has random draws that no step has.
        """
        size = self.sampler.config.questions_per_step
        rollouts = Rollouts.of_agents([*groups, *[[]] * (size - len(groups))], self.sampler.mesh)
        with self.sampler.scheduling(rollouts, on_finish, on_group):
            metrics = self._run(self.program, step, -batch or step, learn, len(groups))
        return rollouts, metrics | self.sampler.counts()

    def learn_from(self, step: int, rollouts: Rollouts, size: int, groups: int) -> dict[str, float]:
        """Takes the step on rollouts that have been played. Of the batch's `size` groups, the first so many exist."""
        with self.sampler.scheduling(rollouts, lambda: None):
            metrics = self._run(self.program_for(size), step, step, True, groups)
        return metrics | self.sampler.counts()

    def _run(self, program: Program, step: int, draws: int, learn: bool, groups: int) -> dict[str, float]:
        sampler = self.sampler
        _ = program.compiled  # first, so that a failure to compile costs no state
        arguments = (self.state, self.frozen, sampler.inputs(draws), np.int32(learn))
        self.steps_done = None
        (self.state, results), error = program.run(sampler, sampler.config, *arguments)
        results = jax.device_get(results)
        advantages_QGC = results.pop("advantages")
        metrics = {name: value.item() for name, value in results.items()}
        fault = metrics.pop("fault")
        if not fault or metrics["updates"] <= 1:  # the update in which a fault falls is not applied
            self.steps_done = step if learn and not fault else step - 1
        if fault:
            multihost.raise_together(error or self._broken_contract(advantages_QGC, metrics))
        for rollout in sampler.rollouts:
            own = advantages_QGC[divmod(rollout.index, sampler.config.group_size)]
            for call, advantage in zip(rollout.calls, own, strict=False):
                call.advantage = float(advantage)
        return metrics | {"zero_advantage_share": float((advantages_QGC[:groups] == 0).all(axis=(1, 2)).mean())}

    def _broken_contract(self, advantages: np.ndarray, metrics: dict[str, float]) -> UserError | None:
        """Returns why the program itself stopped, or None if another host's callback made it stop."""
        if len(places := np.argwhere(~np.isfinite(advantages))):
            place = tuple(places[0].tolist())
            return self.parts.estimator.broke(f"advantages must be finite, but that of {place} is {advantages[place]}")
        if not math.isfinite(metrics["loss"]):
            return self.parts.loss.broke(f"the losses must be finite, but their mean is {metrics['loss']}")
        return None
