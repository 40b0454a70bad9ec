"""From the price of a step to that of a run: what its retriever can answer, and its hours. Nothing here is a timing."""

import math
from typing import Any, NamedTuple

from mrsearch_jax.config.fields import Config, is_own_retriever, listed
from mrsearch_jax.data import dataset_name
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.perf.slices import Slice
from mrsearch_jax.search.folder import Folder
from mrsearch_jax.search.spec import Address, parse_spec

# In queries a second.
_ENCODER_RATE = 200  # of a host that encodes with E5-base: 3.5 GFLOP a query
_FLAT_RATE = 77  # of a 64-thread machine that scans wiki-18: 32 GFLOP a query, at 2.5 TFLOP/s
_NODE_RATE = 200  # of one Elasticsearch node, or of BM25 on one host; a guess

_TO_HOST_BYTES = 5e9  # a second, from a host's chips to its memory, which is all that a save holds training up for
_TEST_QUESTIONS = {"nq": 3610, "triviaqa": 11313, "popqa": 14267, "hotpotqa": 7405}
_TEST_QUESTIONS |= {"2wikimultihopqa": 12576, "musique": 2417, "bamboogle": 125}
_OTHER_QUESTIONS = 1000  # assumed of any other data set, which is not read


class Capacity(NamedTuple):
    """What a retriever can answer, and why we assume so."""

    rate: float  # queries a second, for the whole slice
    assumption: str


def search_capacity(config: Config, machine: Slice) -> Capacity:
    """Returns the rate at which the config's retriever is assumed to answer."""
    hosts = machine.hosts
    if config.search_options.on_devices:
        return Capacity(
            _ENCODER_RATE * hosts, f"the devices scan, and each host encodes {_ENCODER_RATE} queries a second"
        )
    if not config.search or is_own_retriever(config.search) or config.env.name:
        return Capacity(math.inf, "no index or server is named, so any number of searches can run at once")
    if isinstance(place := parse_spec(config.search), Address) and place.is_cluster:
        rate = min(_NODE_RATE * len(place.nodes), _ENCODER_RATE * hosts)
        return Capacity(rate, f"each node answers, and each host encodes, {_NODE_RATE} queries a second; a guess")
    if isinstance(place, Address):
        return Capacity(_FLAT_RATE * len(place.nodes), "each server scans wiki-18's flat E5 index with 64 CPU threads")
    if (stamp := Folder(place).read_stamp()) and not stamp.encoder:
        return Capacity(_NODE_RATE * hosts, f"each host answers {_NODE_RATE} queries a second by BM25; a guess")
    return Capacity(_FLAT_RATE * hosts, "each host scans wiki-18's flat E5 index with its CPUs")


def run_hours(config: Config, architecture: Architecture, machine: Slice, seconds: dict[str, float]) -> dict[str, Any]:
    """Returns a run's hours, given the `seconds` of a step. An evaluation's rollouts are priced as training's are."""
    per_question = seconds["sample"] / (config.questions_per_step * config.group_size) * config.eval_samples
    per_question *= (config.eval_episodes or config.episodes) / config.episodes
    sizes = [_TEST_QUESTIONS.get(dataset_name(source), _OTHER_QUESTIONS) for source in listed(config.data.eval)]
    if config.env.name:
        sizes = [config.env.eval_tasks] * len(config.env.settings())
    evaluations = len({0, config.steps, *range(0, config.steps, config.eval_every or config.steps + 1)})
    learners = 2 if config.credit.estimator == "gae" else 1
    state_bytes = 0 if config.lora.rank else 12 * architecture.parameters * learners
    per_save = state_bytes / machine.hosts / _TO_HOST_BYTES
    parts = {
        "steps": config.steps * seconds["step"],
        "evaluations": evaluations * sum(min(size, config.data.eval_limit or size) for size in sizes) * per_question,
        "checkpoints": (1 + math.ceil(config.steps / config.checkpoint_every)) * per_save,
    }
    parts = (parts if config.steps else {}) | {"final_evaluation": sum(sizes) * per_question}
    hours = float(sum(parts.values())) / 3600
    return {
        "priced_hours": round(hours, 2),
        "priced_chip_hours": round(hours * machine.chips, 1),
        "priced_hours_by_part": {name: round(float(value) / 3600, 2) for name, value in parts.items()},
    }
