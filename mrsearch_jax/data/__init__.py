"""Readers for questions and corpora, in the formats that people download or save. No JAX."""

from mrsearch_jax.data.corpus import read_corpus
from mrsearch_jax.data.questions import dataset_name, read_questions
from mrsearch_jax.data.types import Passage, Question

__all__ = ["Passage", "Question", "dataset_name", "read_corpus", "read_questions"]
