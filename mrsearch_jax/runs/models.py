"""The model that a config names: its card and shapes, and its weights when they are asked for."""

from collections.abc import Iterable

import jax
from flax import nnx
from ml_collections import ConfigDict

from mrsearch_jax.config import make_config
from mrsearch_jax.model import hugging_face
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.sharding import make_mesh, shardings_of, with_shardings
from mrsearch_jax.model.tiny import tiny_card
from mrsearch_jax.runs.workdir import Workdir

TINY = "tiny"


class Model:
    def __init__(self, name: str, config: ConfigDict, words: Iterable[str] = ()) -> None:
        """The tiny model's tokenizer keeps `words` whole."""
        self.name, self._seed = name, config.seed
        self.mesh = make_mesh(**config.mesh)
        self.checkpoint = Workdir.find_checkpoint(name)
        if self.checkpoint:
            self._lora = make_config(self.checkpoint[0].read()["config"]).lora
            self.card = self.checkpoint[0].read_card()
        elif name == TINY:
            self.card = tiny_card(words)
        else:
            self.card = hugging_face.read_card(hugging_face.find_folder(name, weights=False))
        automatic = "float32" if jax.default_backend() == "cpu" else "bfloat16"
        self.abstract = self.card.abstract_decoder(automatic if config.dtype == "auto" else config.dtype, self.mesh)

    def load(self) -> Decoder:
        """A checkpoint's LoRA adapters come merged into its weights."""
        like, shardings = self.abstract, shardings_of(self.abstract)
        if self.checkpoint:
            workdir, step = self.checkpoint
            if rank := self._lora.rank:
                shapes = jax.eval_shape(lambda plain: plain.with_adapters(rank, self._lora.alpha, nnx.Rngs(0)), like)
                like = with_shardings(shapes, self.mesh)
            policy = workdir.restore(step, {"policy": {"weights": like}})["policy"]["weights"]
            return jax.jit(Decoder.merged, out_shardings=shardings)(policy) if rank else policy
        if self.name == TINY:
            return jax.jit(
                lambda: Decoder(like.architecture, like.dtype, nnx.Rngs(self._seed)), out_shardings=shardings
            )()
        return hugging_face.read_weights(hugging_face.find_folder(self.name, weights=True), like)
