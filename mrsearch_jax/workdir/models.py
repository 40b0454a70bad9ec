"""The model that a config names: its card and shapes, and its weights when they are asked for."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.config.fields import Config
from mrsearch_jax.config.saving import TINY, from_json
from mrsearch_jax.errors import UserError
from mrsearch_jax.model import hugging_face
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.decoder import Decoder, abstract_decoder
from mrsearch_jax.model.kernels import Backend
from mrsearch_jax.model.lora import merge
from mrsearch_jax.model.sharding import leaf_name, make_mesh, shardings_of, weight_shardings, with_shardings
from mrsearch_jax.model.tiny import tiny_card
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.paths import is_remote, local_copy
from mrsearch_jax.workdir.folder import Workdir


class Model:
    def __init__(self, name: str, config: Config, words: Iterable[str] = ()) -> None:
        """The tiny model's tokenizer keeps `words` whole."""
        self._config, self._words = config, list(words)
        self.mesh = make_mesh(**config.mesh)
        self.checkpoint = Workdir.find_checkpoint(name)
        # A Hugging Face folder in a bucket is downloaded. A run's checkpoints are read where they are.
        self.name = str(local_copy(name)) if is_remote(name) and not self.checkpoint else name
        if self.checkpoint:
            self._lora = from_json(self.checkpoint[0].read()["config"]).lora
            self.card = self.checkpoint[0].read_card()
        elif name == TINY:
            self.card = tiny_card(self._words)
        else:
            self.card = hugging_face.read_card(hugging_face.find_folder(self.name, weights=True))
        self.abstract = abstract_decoder(self.card.architecture, self.mesh, config.dtype, config.engine)

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.card.tokenizer, self.card.end_tokens, **self._config.chat)

    def under(self, config: Config) -> "Model":
        """Returns the same model with the mesh and the kernels of another config, as a fork needs it."""
        other = copy.copy(self)
        other._config, other.mesh, other.chat = config, make_mesh(**config.mesh), self.chat
        other.abstract = abstract_decoder(self.card.architecture, other.mesh, config.dtype, config.engine)
        return other

    def load_reference(self) -> Decoder:
        """Returns `config.reference_model`, or else the policy as RL found it, which only a run tells from this one."""
        name = self._config.reference_model
        if not name and self.checkpoint:
            workdir, step = self.checkpoint
            if workdir.checkpoints.holds(step, "reference"):
                return workdir.restore(step, {"reference": {"weights": self.abstract}})["reference"]["weights"]
            name = f"{workdir.path}/checkpoints/{multihost.on_first(workdir.checkpoints.steps)[0]}"
        reference = Model(name or self.name, self._config, self._words)
        if reference.card.tokenizer.get_vocab() != self.card.tokenizer.get_vocab():
            raise UserError(f"config.reference_model, {name}, has another tokenizer than the policy, {self.name}")
        return reference.load()

    def load(self) -> Decoder:
        """A checkpoint's LoRA adapters come merged into its weights."""
        like, shardings = self.abstract, shardings_of(self.abstract)
        if self.checkpoint:
            policy = self._restore(self._stored)
            return jax.jit(Decoder.merged, out_shardings=shardings)(policy) if self._lora.rank else policy
        if self.name == TINY:
            return _random_weights(like.architecture, like.dtype, like.backend, self.mesh)(self._config.seed)
        return hugging_face.read_weights(hugging_face.find_folder(self.name, weights=True), like)

    def load_weight(self, name: str) -> jax.Array:
        """One weight of a checkpoint, such as "layers/query", as `load` would give it."""
        names = [name, *(name.replace("layers/", f"adapters/{side}/") for side in ("left", "right"))]
        stored = {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(self._stored)}
        arrays = self._restore({name: stored[name] for name in names if name in stored})
        if len(arrays) == 1:
            return arrays[name]
        return jax.jit(merge)(*(arrays[name] for name in names), self._lora.alpha / self._lora.rank)

    @functools.cached_property
    def _stored(self) -> Decoder:
        """The shapes of a checkpoint's policy, with its adapters if it has any."""
        rank, alpha = self._lora.rank, self._lora.alpha
        if not rank:
            return self.abstract
        shapes = jax.eval_shape(lambda plain: plain.with_adapters(rank, alpha, nnx.Rngs(0)), self.abstract)
        return with_shardings(shapes, self.mesh)

    def _restore(self, like: Any) -> Any:
        assert self.checkpoint
        workdir, step = self.checkpoint
        return workdir.restore(step, {"policy": {"weights": like}})["policy"]["weights"]


@functools.cache
def _random_weights(architecture: Architecture, dtype: str, backend: Backend, mesh: Mesh) -> Callable[[int], Decoder]:
    def make(seed: int) -> Decoder:
        return Decoder(architecture, dtype, nnx.Rngs(jax.random.key(seed)), backend)

    return jax.jit(make, out_shardings=weight_shardings(jax.eval_shape(make, 0), mesh))
