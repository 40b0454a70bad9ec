"""The model that a config names: its card and shapes, and its weights when they are asked for."""

import copy
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.config.fields import Config
from mrsearch_jax.config.saving import TINY, from_json
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.decoder import Decoder, abstract_decoder
from mrsearch_jax.model.kernels import Backend
from mrsearch_jax.model.lora import merge
from mrsearch_jax.model.sharding import make_mesh, shardings_of, weight_shardings, with_shardings
from mrsearch_jax.pretrained import hugging_face
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.paths import is_remote, local_copy
from mrsearch_jax.sizing.choice import Hardware, check_fits, sized
from mrsearch_jax.workdir import without_base
from mrsearch_jax.workdir.folder import Workdir


class Model:
    def __init__(
        self, name: str, config: Config, words: Iterable[str] = (), index_numbers: int = 0, training: bool = False
    ) -> None:
        """Reads the model's card. The tiny model's tokenizer keeps `words` whole.

        The last two arguments say what else takes memory on the devices.
        """
        self._words = list(words)
        self._base: dict[str, jax.Array] = {}  # see `restore`
        self.checkpoint = Workdir.find_checkpoint(name)
        # A Hugging Face folder in a bucket is downloaded. A run's checkpoints are read where they are.
        self.name = str(local_copy(name)) if is_remote(name) and not self.checkpoint else name
        if self.checkpoint:
            self._trained = from_json(self.checkpoint[0].read()["config"])
            self._lora = self._trained.lora
            self.card = self.checkpoint[0].read_card()
        elif name == TINY:
            self.card = tiny_card(self._words)
        else:
            self.card = hugging_face.read_card(hugging_face.find_folder(self.name, weights=True))
        self._place(config, index_numbers, training)

    def _place(self, config: Config, index_numbers: int, training: bool) -> None:
        """Chooses the mesh and the kernels. From here on, `self.config` has the sizes that `config` leaves open."""
        architecture = self.card.architecture
        hardware = Hardware.found()
        self.config = sized(config, architecture, hardware, index_numbers, training)
        self.mesh = make_mesh(**self.config.mesh)
        self.abstract = abstract_decoder(architecture, self.mesh, self.config)
        if training:
            check_fits(self.config, architecture, hardware, index_numbers)

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.card.tokenizer, self.card.end_tokens, **self.config.chat)

    def under(self, config: Config, index_numbers: int) -> "Model":
        """Returns the same model with the mesh and the kernels of another config, as a fork needs it."""
        other = copy.copy(self)
        other.chat = self.chat
        other._place(config, index_numbers, training=True)
        return other

    def load_reference(self) -> Decoder:
        """Returns `config.reference_model`, or else the policy as RL found it, which only a run tells from this one."""
        name = self.config.reference_model
        if not name and self.checkpoint:
            workdir, step = self.checkpoint
            if workdir.checkpoints.holds(step, "reference"):
                return workdir.restore(step, {"reference": {"weights": self.abstract}})["reference"]["weights"]
            name = f"{workdir.path}/checkpoints/{multihost.on_first(workdir.checkpoints.steps)[0]}"
        reference = Model(name or self.name, self.config, self._words)
        if reference.card.tokenizer.get_vocab() != self.card.tokenizer.get_vocab():
            raise UserError(f"config.reference_model, {name}, has another tokenizer than the policy, {self.name}")
        if reference.abstract.backend.is_recurrent and self.abstract.backend.shares_prefixes:
            raise UserError(f"config.reference_model, {name}, has recurrent layers, so the policy must have some too")
        return reference.load()

    def load(self, merged: bool = True) -> Decoder:
        """Returns the weights. A checkpoint's LoRA adapters come `merged` into them, or else as training had them."""
        like = self.abstract
        shardings = shardings_of(like)
        if self.checkpoint:
            policy = self._restore(self._stored)
            return jax.jit(Decoder.merged, out_shardings=shardings)(policy) if self._lora.rank and merged else policy
        if self.name == TINY:
            return random_weights(like, self.mesh, self.config.seed)
        return hugging_face.read_weights(hugging_face.find_folder(self.name, weights=True), like)

    def load_weight(self, name: str) -> jax.Array:
        """Returns one weight of a checkpoint, such as "layers/query", as `load` would give it."""
        owner, _, own_name = name.rpartition("/")
        names = [name, *(f"{owner.replace('layers', 'adapters')}/{side}/{own_name}" for side in ("left", "right"))]
        stored = without_base.by_name(self._stored)
        arrays = self._restore({name: stored[name] for name in names if name in stored})
        if len(arrays) == 1:
            return arrays[name]
        return jax.jit(merge)(*(arrays[name] for name in names), self._lora.alpha / self._lora.rank)

    @functools.cached_property
    def _stored(self) -> Decoder:
        """The shapes of a checkpoint's policy, with its adapters if it has any."""
        rank = self._lora.rank
        alpha = self._lora.alpha
        if not rank:
            return self.abstract
        shapes = jax.eval_shape(lambda plain: plain.with_adapters(rank, alpha, nnx.Rngs(0)), self.abstract)
        return with_shardings(shapes, self.mesh)

    def _restore(self, like: Any) -> Any:
        return self.restore({"policy": {"weights": like}})["policy"]["weights"]

    def lacks_base(self, step: int | None = None) -> bool:
        """Returns whether the checkpoint, or that of another `step` of its run, leaves out LoRA's frozen weights."""
        assert self.checkpoint
        workdir, own_step = self.checkpoint
        step = own_step if step is None else step
        return not self._lora.store_base and workdir.checkpoints.holds(step, without_base.CHECKSUMS)

    def restore(self, like: Any, step: int | None = None) -> Any:
        """Returns any part of the checkpoint's state, or of that of another `step` of its run."""
        assert self.checkpoint
        restore = functools.partial(self.checkpoint[0].restore, self.checkpoint[1] if step is None else step)
        if not self.lacks_base(step):
            return restore(like)
        source = self._trained.model
        if Path(source).is_absolute() and not Path(source).exists():  # it has moved, so `config.model` must say where
            source = self.config.model or source
        if not self._base or any(array.is_deleted() for array in self._base.values()):
            base = Model(source, self.config.with_values({"seed": self._trained.seed}), self._words)
            self._base = without_base.by_name(base.load())
        return without_base.restored(like, restore, self._base, source)


def random_weights(like: Decoder, mesh: Mesh, seed: int) -> Decoder:
    return _initialiser(like.architecture, like.dtype, like.backend, mesh)(seed)


@functools.cache
def _initialiser(architecture: Architecture, dtype: str, backend: Backend, mesh: Mesh) -> Callable[[int], Decoder]:
    def make(seed: int) -> Decoder:
        return Decoder(architecture, dtype, nnx.Rngs(jax.random.key(seed)), backend)

    return jax.jit(make, out_shardings=weight_shardings(jax.eval_shape(make, 0), mesh))
