"""From a config to the things it names: questions, a retriever, a model and an agent."""

import dataclasses
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import jax
from flax import nnx
from ml_collections import ConfigDict

from mrsearch_jax import rewards
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.mr_search import MRSearch
from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.data import Question, dataset_name, read_questions, world
from mrsearch_jax.engine.stops import stop_table
from mrsearch_jax.errors import UserError
from mrsearch_jax.model import hugging_face
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.model.tiny import tiny_card
from mrsearch_jax.runs.sampler import Sampler
from mrsearch_jax.runs.step import shardings_of
from mrsearch_jax.runs.workdir import Workdir
from mrsearch_jax.search import Retriever, SearchOptions, ensure_index, open_retriever

TINY = "tiny"
_TAGS = [f"<{slash}{tag}>" for tag in ("search", "answer", "information") for slash in ("", "/")]


def load_datasets(sources: str, limit: int = 0) -> dict[str, list[Question]]:
    datasets: dict[str, list[Question]] = {}
    for source in filter(None, map(str.strip, sources.split(","))):
        if source in (world.TRAIN, world.TEST):
            _, train, test = world.generate()
            name, questions = "world", train if source == world.TRAIN else test
        else:
            name, questions = dataset_name(source), read_questions(source)
        datasets[source if name in datasets else name] = questions[: limit or None]
    return datasets


@contextmanager
def searching(config: ConfigDict, home: Path) -> Iterator[Retriever]:
    """The config's retriever, indexing its corpus first if need be. Without `search`, the index lives in `home`."""
    spec, corpus = config.search or str(home / "index"), config.data.corpus
    options = SearchOptions(**config.search_options)
    if spec.startswith(("http://", "https://")):
        corpus = ""  # a /retrieve server has an index of its own
    if corpus == world.CORPUS:
        with tempfile.TemporaryDirectory() as folder:
            world.write_corpus(Path(folder, "world.jsonl"))
            ensure_index(f"{folder}/world.jsonl", spec, options)
    elif corpus:
        ensure_index(corpus, spec, options)
    elif not config.search and not Path(spec).exists():
        raise UserError("there is nothing to search: set --config.data.corpus=FILE, or --config.search to an index")
    with closing(open_retriever(spec, options)) as retriever:
        yield retriever


class Model:
    """A model's card and shapes on the config's mesh. Its weights are read only when asked for."""

    def __init__(self, name: str, config: ConfigDict) -> None:
        self.name, self._seed = name, config.seed
        self.mesh = make_mesh(**config.mesh)
        self.checkpoint = Workdir.find_checkpoint(name)
        if self.checkpoint:
            self.checkpoint[0].read()  # refuses a later format
            self.card = hugging_face.read_card(self.checkpoint[0].card)
        elif name == TINY:
            self.card = tiny_card([*_TAGS, *world.vocabulary()])
        else:
            self.card = hugging_face.read_card(hugging_face.find_folder(name, weights=False))
        automatic = "float32" if jax.default_backend() == "cpu" else "bfloat16"
        self.abstract = self.card.abstract_decoder(automatic if config.dtype == "auto" else config.dtype, self.mesh)

    def load(self) -> Decoder:
        if self.checkpoint:
            workdir, step = self.checkpoint
            return workdir.restore(step, {"policy": {"weights": self.abstract}})["policy"]["weights"]
        if self.name == TINY:
            return random_decoder(self.abstract, self._seed)
        return hugging_face.read_weights(hugging_face.find_folder(self.name, weights=True), self.abstract)


def random_decoder(like: Decoder, seed: int) -> Decoder:
    return jax.jit(lambda: Decoder(like.architecture, like.dtype, nnx.Rngs(seed)), out_shardings=shardings_of(like))()


@dataclass(frozen=True)
class Setup:
    config: ConfigDict
    model: Model
    agent: MRSearch
    sampler: Sampler

    @classmethod
    def create(cls, config: ConfigDict, model_name: str, retriever: Retriever) -> "Setup":
        model = Model(model_name, config)
        chat = Chat(model.card.tokenizer, model.card.end_tokens)
        score = {"em": rewards.exact_match, "f1": rewards.f1}[config.reward]
        prompts = Prompts(**config.prompts)
        agent = MRSearch(chat, retriever, prompts, score, config.episodes, config.context_tokens, **config.agent)
        table = stop_table(chat.token_texts(), agent.stops, chat.end_tokens)
        return cls(config, model, agent, Sampler(config, model.mesh, agent.stops, table))

    def check_room(self, questions: Iterable[Question]) -> None:
        """Long questions fall under the overflow rule. If even the shortest does, the config is at fault."""
        needed = len(self.agent.opening(min(questions, key=lambda question: len(question.question))))
        if needed >= self.config.context_tokens:
            raise UserError(
                f"config.context_tokens is {self.config.context_tokens}, but the prompt alone takes {needed}"
            )

    def settings(self) -> dict[str, object]:
        """All that a score depends on."""
        fields = ("episodes", "context_tokens", "seed", "deterministic", "search")
        return {name: self.config[name] for name in fields} | {
            "model": self.model.name,
            "checkpoint": self.model.checkpoint and self.model.checkpoint[1],
            "dtype": self.model.abstract.dtype,
            "questions": self.config.data.eval,
            "retrieval": self.agent.retriever.kind,
            "agent": self.config.agent.to_dict(),
            "prompts": dataclasses.asdict(self.agent.prompts),
            "decoding": self.config.eval_sampling.to_dict(),
        }
