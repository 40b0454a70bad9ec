"""E5 embeddings, as Search-R1 computes them."""

import importlib
import threading
from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from mrsearch_jax.data.types import Passage
from mrsearch_jax.data.wiki18 import contents
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import expand_home
from mrsearch_jax.search.options import SearchOptions
from mrsearch_jax.search.store import Stamp

MAX_TOKENS = 256
LENGTH_STEP = 16
SAME_VECTOR = 0.99  # the least cosine between two encodings of a text; allows for half precision


def import_dense(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"dense retrieval needs {module}: pip install 'mrsearch-jax[dense]'") from None


class Encoder:
    def __init__(self, name: str, device: str) -> None:
        self._torch = import_dense("torch")
        from transformers import AutoModel, AutoTokenizer

        self.name = str(folder.resolve()) if (folder := expand_home(name)).is_dir() else name
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(self.name)
            self._model = AutoModel.from_pretrained(self.name, dtype=self._torch.float32).eval().to(device)
        except (OSError, ValueError, RuntimeError, AssertionError) as error:  # torch asserts that it has CUDA
            raise UserError(f"cannot load the encoder {name} on {device}: {str(error).splitlines()[0]}") from None
        self._rows = 4 if device == "cpu" else 64
        self._lock = threading.Lock()  # a tokenizer cannot be shared, and one batch already uses every core
        self.probe: list[float] = self.queries(["which model is this?"])[0].tolist()

    def queries(self, queries: Sequence[str]) -> np.ndarray:
        return self._encode([f"query: {query}" for query in queries])

    def passages(self, passages: Sequence[Passage]) -> np.ndarray:
        return self._encode([f"passage: {contents(passage.title, passage.text)}" for passage in passages])

    def _encode(self, texts: list[str]) -> np.ndarray:
        """Unit vectors. A text alone decides the shape of its batch, so its rounding owes nothing to the others."""
        vectors = np.empty((len(texts), self._model.config.hidden_size), np.float32)
        with self._lock, self._torch.inference_mode():
            tokens = self._tokenizer(texts, truncation=True, max_length=MAX_TOKENS, split_special_tokens=True).input_ids
            by_length = defaultdict(list)
            for place, ids in enumerate(tokens):
                by_length[-(-len(ids) // LENGTH_STEP) * LENGTH_STEP].append(place)
            for length, places in by_length.items():
                for start in range(0, len(places), self._rows):
                    batch = places[start : start + self._rows]
                    vectors[batch] = self._mean_states([tokens[place] for place in batch], length)[: len(batch)]
        return vectors

    def _mean_states(self, rows: list[list[int]], length: int) -> np.ndarray:
        rows = rows + rows[:1] * (self._rows - len(rows))
        ids: Any = self._torch.tensor([row + [0] * (length - len(row)) for row in rows], device=self._model.device)
        mask = ids.new_tensor([[1] * len(row) + [0] * (length - len(row)) for row in rows])
        states = self._model(input_ids=ids, attention_mask=mask).last_hidden_state
        # Once normalised, the sum over real tokens is their mean.
        return self._torch.nn.functional.normalize((states * mask[..., None]).sum(1), dim=-1).cpu().numpy()


def encoder_of(stamp: Stamp, options: SearchOptions, index_name: str) -> Encoder | None:
    """The encoder that an index was built with, from the place in `options` if there is one. None for BM25."""
    if not stamp.encoder:
        if options.encoder:
            raise UserError(f"the index at {index_name} is BM25, so it cannot use the encoder {options.encoder}")
        return None
    encoder = Encoder(options.encoder or stamp.encoder, options.encoder_device)
    if len(encoder.probe) != len(stamp.probe) or np.dot(encoder.probe, stamp.probe) < SAME_VECTOR:
        raise UserError(f"the index at {index_name} was built with {stamp.encoder}, and {encoder.name} now differs")
    return encoder
