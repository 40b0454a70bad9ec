"""Embeddings by sentence-transformers, with a model's own pooling and prompts, or else as Search-R1 uses E5."""

import importlib
import re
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
_E5_PROMPTS = {"query": "query: ", "document": "passage: "}
_PASSAGE_PROMPTS = ("document", "passage", "corpus")  # the names that models give it
SAME_VECTOR = 0.99  # the least cosine between two encodings of a text; allows for half precision


def import_dense(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"dense retrieval needs {module}: pip install 'mrsearch-jax[dense]'") from None


class Encoder:
    def __init__(self, name: str, device: str, as_e5: bool = False) -> None:
        """`as_e5` sets the model's own pooling and prompts aside."""
        self._torch, library = import_dense("torch"), import_dense("sentence_transformers")
        from transformers import AutoConfig

        self.name = str(folder.resolve()) if (folder := expand_home(name)).is_dir() else name
        try:
            if AutoConfig.from_pretrained(self.name).model_type == "dpr":
                raise ValueError("DPR has one encoder for questions and another for passages; use one such as E5")
            model = library.SentenceTransformer(self.name, device=device, model_kwargs={"dtype": self._torch.float32})
            self._model, self._tokenizer = model.eval(), model.tokenizer
        except (OSError, ValueError, RuntimeError, AssertionError, AttributeError) as error:  # torch asserts CUDA
            raise UserError(f"cannot load the encoder {name} on {device}: {str(error).splitlines()[0]}") from None
        prompts = {side: prompt for side, prompt in model.prompts.items() if prompt}
        self._as_e5 = as_e5
        if as_e5 or not (prompts or _is_other_than_e5(self.name)):
            prompts = _E5_PROMPTS
        self.prompts = prompts.get("query", ""), next(filter(None, map(prompts.get, _PASSAGE_PROMPTS)), "")
        self._rows = 4 if device == "cpu" else 64
        self._lock = threading.Lock()  # a tokenizer cannot be shared, and one batch already uses every core
        self.probe: list[float] = self.queries(["which model is this?"])[0].tolist()

    def queries(self, queries: Sequence[str]) -> np.ndarray:
        return self._encode(self.prompts[0], queries)

    def passages(self, passages: Sequence[Passage]) -> np.ndarray:
        return self._encode(self.prompts[1], [contents(passage.title, passage.text) for passage in passages])

    def _encode(self, prompt: str, texts: Sequence[str]) -> np.ndarray:
        """Unit vectors. A text alone decides the shape of its batch, so its rounding owes nothing to the others."""
        vectors: dict[int, np.ndarray] = {}
        limit = min(MAX_TOKENS, self._model.max_seq_length or MAX_TOKENS)
        with self._lock, self._torch.inference_mode():
            prompted = [prompt + text for text in texts]
            tokens = self._tokenizer(prompted, truncation=True, max_length=limit, split_special_tokens=True).input_ids
            prompt_length = len(self._tokenizer(prompt).input_ids) - 1 if prompt else 0  # some poolings leave it out
            by_length = defaultdict(list)
            for place, ids in enumerate(tokens):
                by_length[min(-(-len(ids) // LENGTH_STEP) * LENGTH_STEP, limit)].append(place)
            for length, places in by_length.items():
                for start in range(0, len(places), self._rows):
                    batch = places[start : start + self._rows]
                    pooled = self._pooled([tokens[place] for place in batch], length, prompt_length)
                    vectors.update(zip(batch, pooled, strict=False))
        return np.stack([vectors[place] for place in range(len(texts))])

    def _pooled(self, rows: list[list[int]], length: int, prompt_length: int) -> np.ndarray:
        rows = rows + rows[:1] * (self._rows - len(rows))
        ids: Any = self._torch.tensor([row + [0] * (length - len(row)) for row in rows], device=self._model.device)
        mask = ids.new_tensor([[1] * len(row) + [0] * (length - len(row)) for row in rows])
        features = self._model({"input_ids": ids, "attention_mask": mask, "prompt_length": prompt_length})
        pooled = (
            (features["token_embeddings"] * mask[..., None]).sum(1) if self._as_e5 else features["sentence_embedding"]
        )
        return self._torch.nn.functional.normalize(pooled, dim=-1).cpu().numpy()


def _is_other_than_e5(name: str) -> bool:
    """E5 needs prompts and declares none. A folder not laid out for sentence-transformers is taken for E5 too."""
    folder = expand_home(name)
    if re.search(r"(?<![a-z0-9])e5(?![a-z0-9])", folder.name.lower()):
        return False
    if not folder.is_dir():
        return True
    card = folder / "README.md"
    return (folder / "modules.json").exists() and not (card.exists() and b"passage: " in card.read_bytes())


def encoder_of(stamp: Stamp, options: SearchOptions, index_name: str) -> Encoder | None:
    """The encoder that an index was built with, from the place in `options` if there is one. None for BM25."""
    if not stamp.encoder:
        if options.encoder:
            raise UserError(f"the index at {index_name} is BM25, so it cannot use the encoder {options.encoder}")
        return None
    name, device = options.encoder or stamp.encoder, options.encoder_device

    def likeness(encoder: Encoder) -> float:
        return float(np.dot(encoder.probe, stamp.probe)) if len(encoder.probe) == len(stamp.probe) else 0

    encoder = Encoder(name, device)
    if likeness(encoder) < 1 - 1e-5:  # an index of an earlier release used its model as E5, whatever it was
        encoder = max(encoder, Encoder(name, device, as_e5=True), key=likeness)
    if likeness(encoder) < SAME_VECTOR:
        raise UserError(f"the index at {index_name} was built with {stamp.encoder}, and {encoder.name} now differs")
    return encoder
