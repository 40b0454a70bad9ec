"""Times the real training step on a workload that fixes every turn's length and reward."""

import json
import resource
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from mrsearch_jax.config.checks import check_trainable
from mrsearch_jax.config.fields import Config
from mrsearch_jax.config.loading import changed, make_config
from mrsearch_jax.engine.messages import TILE_TOKENS
from mrsearch_jax.engine.requests import Agent, Generate, UseTool
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.decoder import Decoder, abstract_decoder
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.perf.profiling import peak_operations_per_second, trace_folder, tracing
from mrsearch_jax.perf.steps import ScriptedStep, engine_layout
from mrsearch_jax.pretrained.hugging_face import read_shapes
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.stopping import protected
from mrsearch_jax.sizing.choice import Hardware, sized
from mrsearch_jax.tasks.search import SearchTask
from mrsearch_jax.workdir.models import Model, random_weights

_LONGEST_ROW = 8192
_METRICS = (
    *("decode_steps", "prefill_passes", "prefilled_tokens", "trained_rows", "trained_row_tokens"),
    *("grad_norm", "log_prob_gap"),
)


def bench(
    path: Path, overrides: Sequence[str] = (), profile: Path | None = None, shapes: str | None = None
) -> dict[str, float]:
    """Returns what `mrsearch bench` prints. With `shapes`, the model is random, and nothing is downloaded."""
    groups, fields, delay = _read_workload(path)
    if shapes:
        fields |= {"model": shapes, "dtype": "auto"}
    # Rows have room for two of the longest rollouts, as a run's usually do.
    row = min(2 * fields["context_tokens"], _LONGEST_ROW)
    fields["engine"]["micro_batch_tokens"] = max(row, make_config(fields, overrides).context_tokens)
    config = changed(make_config(fields, overrides))
    profile = trace_folder(profile)
    check_trainable(changed(config, {"data": {"train": str(path)}}))
    config, mesh, abstract, policy = _random_model(config) if shapes else _real_model(config)
    step = ScriptedStep(config, mesh, abstract, policy)
    agents = _agents(groups, abstract.architecture.known_tokens, delay, config.seed)

    start = time.perf_counter()
    memory = step.compile().memory_analysis()
    compile_seconds = time.perf_counter() - start
    with tracing(profile):
        times = [time.perf_counter()]  # the start, and then the end of each rollout
        rollouts, metrics = protected(lambda: step.run(agents, lambda: times.append(time.perf_counter())))
        end = time.perf_counter()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds = {"step": end - times[0], "compile": compile_seconds, "sample": times[-1] - times[0]}
    seconds |= {"update": end - times[-1], **step.sampling_seconds}

    calls = [call for rollout in rollouts for call in rollout.calls]
    sampled = sum(multihost.gather(sum(call.tokens for call in calls)))
    trained = sum(multihost.gather(sum(call.tokens for call in calls if call.advantage)))
    prefilled = metrics["prefilled_tokens"]
    in_rows = metrics["trained_row_tokens"]
    per_token, per_logits = abstract.architecture.forward_operations
    passes = 2 if config.lora.rank else 3  # LoRA needs no gradient of the weights
    flops = per_token * (prefilled + sampled + passes * in_rows) + per_logits * (sampled + passes * trained)
    peak = peak_operations_per_second(mesh, abstract.dtype)
    shards = mesh.shape["data"]
    layout = engine_layout(config, abstract.architecture)
    shares = {
        "prefill_useful": prefilled / max(metrics["prefill_passes"] * shards * layout.tiles * TILE_TOKENS, 1),
        "decode_useful": sampled / (metrics["decode_steps"] * shards * layout.slots),
        "update_useful": in_rows / max(metrics["padded_row_tokens"], 1),
        "share_of_peak": flops / seconds["step"] / peak,
    }
    assert memory is not None
    return {
        **{name: round(value, 2) for name, value in (seconds | shares).items()},
        "sampled_tokens": sampled,
        **{name: metrics[name] for name in _METRICS},
        "peak_gflops": round(peak / 1e9),
        "device_gb": round((memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9, 4),
        "peak_gb": round(resident / 1e9, 2),
    }


def _real_model(config: Config) -> tuple[Config, Mesh, Decoder, Decoder]:
    """Returns the sized config, the mesh, and the model's shapes and weights."""
    model = Model(config.model, config, SearchTask(config).vocabulary(), training=True)
    return model.config, model.mesh, model.abstract, model.load()


def _random_model(config: Config) -> tuple[Config, Mesh, Decoder, Decoder]:
    """Returns the same as `_real_model`, with random weights."""
    architecture = read_shapes(config.model)
    config = sized(config, architecture, Hardware.found())
    mesh = make_mesh(**config.mesh)
    abstract = abstract_decoder(architecture, mesh, config)
    return config, mesh, abstract, random_weights(abstract, mesh, config.seed)


def _agents(groups: list[dict[str, Any]], known: int, delay: float, seed: int) -> list[list[Agent]]:
    """Returns agents that keep to the workload's lengths, with random prompts and search results."""

    def environment(fillers: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        time.sleep(delay)
        return fillers

    def agent(context: tuple[int, ...], rollout: dict[str, Any], rng: np.random.Generator) -> Agent[None]:
        last_calls = {}
        for turn in rollout["turns"]:
            call = yield Generate(context, turn["generate"], episode=turn["episode"])
            last_calls[turn["episode"]] = call
            context += call.ids
            if turn["append"]:
                context += yield UseTool(environment, tuple(rng.integers(known, size=turn["append"]).tolist()))
        for episode, call in last_calls.items():
            call.reward = rollout["rewards"][episode]

    agents = []
    for group, rng in zip(groups, np.random.default_rng(seed).spawn(len(groups)), strict=True):
        prompt = tuple(rng.integers(known, size=group["prompt"]).tolist())
        agents.append([agent(prompt, rollout, *rng.spawn(1)) for rollout in group["rollouts"]])
    return agents


def _read_workload(path: Path) -> tuple[list[dict[str, Any]], dict[str, Any], float]:
    """Returns a workload's groups, the config fields that they imply, and the seconds that each search takes."""
    try:
        workload = json.loads(path.read_bytes())
        groups = workload["groups"]
        rollouts = [rollout for group in groups for rollout in group["rollouts"]]
        turns = [turn for rollout in rollouts for turn in rollout["turns"]]
        sizes = {len(group["rollouts"]) for group in groups}
        episodes = {len([float(reward) for reward in rollout["rewards"]]) for rollout in rollouts}
        if len(sizes) != 1 or len(episodes) != 1:
            raise ValueError("every group needs the same number of rollouts, and every rollout of rewards")
        positive = [group["prompt"] for group in groups]
        positive += [length for turn in turns for length in (turn["generate"], turn["append"] + 1)]
        has_bad_length = any(type(length) is not int or length < 1 for length in positive)
        if has_bad_length or any(turn["episode"] not in range(*episodes) for turn in turns):
            raise ValueError("a length is not a positive whole number, or a turn's episode has no reward")
        lengths = [
            group["prompt"] + sum(turn["generate"] + turn["append"] for turn in rollout["turns"])
            for group in groups
            for rollout in group["rollouts"]
        ]
        fields = {
            "model": workload["model"],
            "dtype": workload["dtype"],
            "questions_per_step": len(groups),
            "group_size": sizes.pop(),
            "episodes": episodes.pop(),
            "context_tokens": max(16, *lengths),
            "agent": {"max_turns": max(len(rollout["turns"]) for rollout in rollouts)},
            "ppo": {"mini_batches": 1},
            "engine": {"remat": False},
        }
        return groups, fields, float(workload.get("search_seconds", 0))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks the field {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not a workload: {cause}") from error
