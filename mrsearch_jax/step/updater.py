"""The host's handle on the training step: it owns the state, because every call of the step donates it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from mrsearch_jax.engine.requests import Rollout
from mrsearch_jax.engine.scheduler import OnGroup
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.decoder import Decoder, make_critic
from mrsearch_jax.model.sharding import shardings_of, with_shardings
from mrsearch_jax.rl.update import Learner
from mrsearch_jax.runtime import multihost
from mrsearch_jax.step.parts import Recipe
from mrsearch_jax.step.programs import Program, shared_program
from mrsearch_jax.step.sampler import Groups, Sampler
from mrsearch_jax.step.train_step import State, train_step


def needs_reference(config: ConfigDict, recipe: Recipe, scores: tuple[str, ...]) -> bool:
    return bool(config.ppo.kl_weight or recipe.loss.needs.reference or "reference" in scores)


class Stepper:
    state: State

    def __init__(
        self,
        sampler: Sampler,
        abstract_policy: Decoder,
        max_calls: int,
        recipe: Recipe | None = None,
        reference: Decoder | None = None,
    ) -> None:
        """`reference` is that of `config.reference_model`, if it is needed. It may be abstract until the step runs."""
        self.sampler, self._max_calls, config = sampler, max_calls, sampler.config
        if config.questions_per_step % (shards := sampler.mesh.shape["data"]):
            raise UserError(f"config.questions_per_step must be a multiple of the {shards} data shards")
        self.recipe, self.frozen = recipe or Recipe(config), {"reference": reference} if reference else {}
        self.steps_done: int | None = 0  # None while a step runs, and after one that failed between two of its updates
        self.abstract_state = with_shardings(jax.eval_shape(self._initial_state, abstract_policy), sampler.mesh)

    @property
    def models(self) -> dict[str, Decoder]:
        return {name: learner.weights for name, learner in self.state.items()} | self.frozen

    def start_from(self, policy: Decoder) -> None:
        """Takes over the memory of `policy`."""
        shardings = shardings_of(self.abstract_state)
        self.state = jax.jit(self._initial_state, out_shardings=shardings, donate_argnums=0)(policy)

    def copy_from(self, other: "Stepper") -> None:
        """A model that `other` lacks, or holds in another form, starts afresh from its present policy."""

        def copy(tree: Any) -> Any:
            return jax.device_put(tree, shardings_of(tree), may_alias=False)

        def form(learner: Learner | None) -> Any:
            return jax.tree.structure(learner), [leaf.shape for leaf in jax.tree.leaves(learner)]

        same = [name for name, like in self.abstract_state.items() if form(like) == form(other.state.get(name))]
        if self.recipe.parts["optimizer.name"].label != other.recipe.parts["optimizer.name"].label:
            same = [name for name in same if name == "reference"]
        self.state = {}
        if len(same) < len(self.abstract_state):
            self.start_from(copy(other.state["policy"].weights))
        self.state |= {name: copy(other.state[name]) for name in same}
        self.steps_done = other.steps_done

    def _initial_state(self, start: Decoder) -> State:
        config, start = self.sampler.config, start.merged()
        rank, alpha = config.lora.rank, config.lora.alpha
        models = {"policy": start.with_adapters(rank, alpha, nnx.Rngs(config.seed)) if rank else start}
        if self.recipe.has_critic:
            models["critic"] = make_critic(start)
        optimizer = self.recipe.optimizer(config.optimizer.learning_rate, config)
        state = {name: Learner(model, optimizer.init(model.trainable)) for name, model in models.items()}
        if needs_reference(config, self.recipe, self.sampler.loop.scores) and not self.frozen:
            state["reference"] = Learner(jax.tree.map(jnp.copy, start), ())
        return state

    @functools.cached_property
    def program(self) -> Program:
        sampler, mesh = self.sampler, self.sampler.mesh
        frozen, learn = with_shardings((self.frozen, jax.ShapeDtypeStruct((), np.int32)), mesh)
        return shared_program(
            (sampler.loop, self.recipe.key, self._max_calls),
            functools.partial(train_step, sampler.loop, self.recipe, self._max_calls),
            sampler.config,
            mesh,
            (self.abstract_state, frozen, *sampler.abstract_arguments, learn),
            donate_argnums=0,
            out_shardings=(shardings_of(self.abstract_state), NamedSharding(mesh, P())),
        )

    def __call__(
        self,
        step: int,
        groups: Groups,
        on_finish: Callable[[], None] = lambda: None,
        on_group: OnGroup = lambda _: None,
        learn: bool = True,
        part: int = 0,
    ) -> tuple[list[Rollout], dict[str, float]]:
        """Returns this host's rollouts, and the metrics of all hosts. A `part` above 0 has draws that no step has."""
        _ = self.program.compiled  # so that a part that cannot be traced costs no state
        arguments = (self.state, self.frozen, *self.sampler.arguments(-part or step), np.int32(learn))
        self.steps_done = None
        rollouts, (self.state, results), error = self.sampler.serve(
            self.program, arguments, groups, on_finish, on_group
        )
        results = jax.device_get(results)
        advantages = results.pop("advantages")
        metrics = {name: value.item() for name, value in results.items()}
        fault = metrics.pop("fault")
        if not fault or metrics["updates"] <= 1:  # the update in which a fault falls is not applied
            self.steps_done = step if learn and not fault else step - 1
        if fault:
            multihost.raise_together(error or self._breach(advantages, metrics))
        for rollout in rollouts:
            own = advantages[divmod(rollout.index, self.sampler.config.group_size)]
            for call, advantage in zip(rollout.calls, own, strict=False):
                call.advantage = float(advantage)
        return rollouts, metrics | self.sampler.counts()

    def _breach(self, advantages: np.ndarray, metrics: dict[str, float]) -> UserError | None:
        """Why the program itself stopped, unless another host's callback made it."""
        if len(places := np.argwhere(~np.isfinite(advantages))):
            place = tuple(places[0].tolist())
            return self.recipe.estimator.broke(f"advantages must be finite, but that of {place} is {advantages[place]}")
        if not math.isfinite(metrics["loss"]):
            return self.recipe.loss.broke(f"the losses must be finite, but their mean is {metrics['loss']}")
        return None
