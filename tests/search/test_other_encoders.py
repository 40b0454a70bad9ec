"""Encoders and FAISS files that were made elsewhere, with a tiny random model."""

import json
import random

import numpy as np
import pytest
import torch
import transformers

from mrsearch_jax.data import Passage
from mrsearch_jax.errors import UserError
from mrsearch_jax.search import SearchOptions, build_index, building
from mrsearch_jax.search.encoder import Encoder

faiss = pytest.importorskip("faiss")
library = pytest.importorskip("sentence_transformers")

WORDS = [f"w{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
ROWS = [(str(7 + n), "", " ".join(random.Random(n).sample(WORDS, 4) * 3)) for n in range(80)]


def save_plain(folder, family=transformers.BertModel):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = family(family.config_class(vocab_size=len(vocabulary), initializer_range=0.1, **sizes))
    model.get_input_embeddings().weight.data *= 10
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def own(tmp_path):
    """A model with a pooling and a prompt of its own, and its folder."""
    model = library.SentenceTransformer(save_plain(tmp_path / "plain"), prompts={"query": "wa wb "}, device="cpu")
    model[1] = type(model[1])(32, "cls")
    model.save(folder := str(tmp_path / "own"))
    return model, folder


def test_a_models_own_pooling_and_prompts_are_used(own):
    (model, folder), texts = own, ["wc wd", "we"]
    expected = model.encode_query(texts, normalize_embeddings=True)
    np.testing.assert_allclose(Encoder(folder, "cpu").queries(texts), expected, atol=1e-5)


def test_an_index_that_used_such_a_model_as_e5_still_opens(own, write_corpus, opened, tmp_path, monkeypatch):
    as_e5 = Encoder(own[1], "cpu", as_e5=True)
    with monkeypatch.context() as patch:
        patch.setattr(building, "_new_stamp", lambda *_: (building.Stamp(encoder=own[1], probe=as_e5.probe), as_e5))
        build_index(write_corpus(ROWS), str(tmp_path / "index"))
    scores = as_e5.passages([Passage(*row) for row in ROWS]) @ as_e5.queries(["wc"])[0]
    assert opened(str(tmp_path / "index")).search(["wc"], 1)[0][0].score == pytest.approx(scores.max(), abs=1e-5)


def test_dpr_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="DPR"):
        Encoder(save_plain(tmp_path, transformers.DPRQuestionEncoder), "cpu")


@pytest.mark.parametrize("kind", ["Flat", "HNSW16", "IVF2,Flat", "IDMap,Flat"])
def test_a_given_index_must_have_the_corpus_order(kind, write_corpus, opened, tmp_path):
    options = SearchOptions(encoder=save_plain(tmp_path / "plain"))
    encoder = Encoder(options.encoder, "cpu")
    vectors = encoder.passages([Passage(*row) for row in ROWS])

    def build(name, rows):
        index = faiss.index_factory(32, kind, faiss.METRIC_INNER_PRODUCT)
        index.train(rows)
        index.add_with_ids(rows, np.arange(7, 87)) if "IDMap" in kind else index.add(rows)
        faiss.write_index(index, file := str(tmp_path / name))
        build_index(write_corpus(ROWS), file, options)
        return file

    with pytest.raises(UserError, match="in another order"):
        build("shifted.faiss", 6 * np.roll(vectors, 5, axis=0))
    assert not json.loads((tmp_path / "shifted.faiss.passages/mrsearch-index.json").read_text())["complete"]
    best = np.argmax(encoder.queries(WORDS) @ vectors.T, axis=1)
    assert [hits[0].id for hits in opened(build("right.faiss", vectors)).search(WORDS, 1)] == [ROWS[n][0] for n in best]
