"""The parts that are traced into the step, each held to its contract."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from mrsearch_jax.config.fingerprint import code_digest
from mrsearch_jax.config.resolver import resolve
from mrsearch_jax.rl.credit import Records
from mrsearch_jax.rl.loss import Batch, Objective
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.step.built_ins import BUILT_INS
from mrsearch_jax.step.programs import Traced


class Recipe:
    def __init__(self, config: ConfigDict, parent: "Recipe | None" = None) -> None:
        """A fork keeps its parent's parts, unless it names others."""
        self._specs = {field: config[field] for field in BUILT_INS}
        self.parts: dict[str, Part] = {}
        self._keys: dict[str, Hashable] = {}
        for field, spec in self._specs.items():
            if parent and (spec is (before := parent._specs[field]) or (isinstance(spec, str) and spec == before)):
                self.parts[field], self._keys[field] = parent.parts[field], parent._keys[field]
            else:
                self.parts[field] = part = resolve(field, spec, BUILT_INS[field])
                self._keys[field] = (
                    part.label if part.built_in else (part.label, code_digest(part.value, contents=True))
                )
        self.estimator, self.loss, self._optimizer, self._schedule = self.parts.values()

    @property
    def key(self) -> Hashable:
        return tuple(self._keys.values())

    @property
    def has_critic(self) -> bool:
        return self.estimator.value is None

    def signals_read(self, shape_QGC: tuple[int, int, int], config: Traced) -> list[str]:
        """Found by tracing the estimator once without them, so that only these travel to the device."""
        if self.estimator.built_in:
            return []
        spy, ints = _Spy(shape_QGC), jax.ShapeDtypeStruct(shape_QGC, jnp.int32)
        blank = Records(*[ints] * 7)._replace(reward=ints.update(dtype=jnp.float32), signals=spy)  # type: ignore[arg-type]
        jax.eval_shape(lambda records: self.advantages(records, config), blank)
        return sorted(spy.names)

    def advantages(self, records: Records, config: Traced) -> jax.Array:
        found, shape = self.estimator.trace(records, config), records.tokens.shape
        rule = f"an estimator must return an advantage for each call, of shape [Q, G, C] = {shape}"
        self.estimator.require(getattr(found, "shape", None) == shape, rule, getattr(found, "shape", found))
        return jnp.where(records.tokens > 0, found, 0).astype(jnp.float32)

    def objective(self, config: Traced) -> Objective:
        part, ppo = self.loss, config.ppo

        def loss(batch: Batch, log_probs: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
            result = part.trace(batch, log_probs, config)
            losses, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
            part.require(isinstance(metrics, Mapping), "a loss's metrics must be a dict", metrics)
            for name, x in [("its losses", losses), *((f"its metric {name!r}", x) for name, x in metrics.items())]:
                rule = f"{name} must have a value for each token, as log_probs has (the step takes the mean)"
                part.require(getattr(x, "shape", None) == log_probs.shape, rule, getattr(x, "shape", x))
            return losses, {name if name == "clip_share" else f"loss/{name}": x for name, x in metrics.items()}

        weights = ppo.unless("kl_weight", 0), ppo.unless("entropy_weight", 0)
        return Objective(loss, config.sampling.temperature, *weights, part.needs.entropy, part.needs.call_sums)

    def learning_rate(self, steps_done: jax.Array, config: Traced) -> jax.Array:
        rate = self._schedule.trace(steps_done, config=config)
        self._schedule.require(jnp.shape(rate) == (), "a schedule must return one number", rate)
        return rate * jnp.minimum((steps_done + 1) / (config.optimizer.warmup_steps + 1), 1)

    def optimizer(self, learning_rate: Any, config: Any) -> optax.GradientTransformation:
        part = self._optimizer
        inner = part.trace(learning_rate, config=config) if callable(part.value) else part.value
        rule = "an optimiser must be an Optax transformation, or a function from a learning rate to one"
        part.require(isinstance(inner, optax.GradientTransformation), rule, inner)
        return optax.chain(optax.clip_by_global_norm(config.optimizer.max_grad_norm), inner)


@jax.tree_util.register_static
class _Spy:
    """Stands in for `records.signals`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self.names = shape, set[str]()

    def __getitem__(self, name: str) -> jax.Array:
        self.names.add(name)
        return jnp.zeros(self._shape)
