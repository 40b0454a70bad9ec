"""The retriever that a config names."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ml_collections import ConfigDict

from mrsearch_jax.data import Passage
from mrsearch_jax.errors import UserError
from mrsearch_jax.search import Retriever, SearchOptions, ensure_index, open_retriever


def open_search(config: ConfigDict, home: Path, corpus: str | Iterable[Passage]) -> Retriever:
    """Indexes `corpus` first if need be. Without `config.search`, the index lives in `home`."""
    spec, options = config.search or str(home / "index"), SearchOptions(**config.search_options)
    if spec.startswith(("http://", "https://")):
        pass  # a /retrieve server has an index of its own
    elif not isinstance(corpus, str):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "generated.jsonl")
            file.write_text("".join(json.dumps(vars(passage)) + "\n" for passage in corpus))
            ensure_index(str(file), spec, options)
    elif corpus:
        ensure_index(corpus, spec, options)
    elif not config.search and not Path(spec).exists():
        raise UserError("there is nothing to search: set --config.data.corpus=FILE, or --config.search to an index")
    return open_retriever(spec, options)
