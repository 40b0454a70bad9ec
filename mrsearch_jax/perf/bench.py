"""Times the real training step on a workload that fixes every turn's length and reward."""

import functools
import json
import resource
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mrsearch_jax.config.checks import check_trainable
from mrsearch_jax.config.loading import changed, make_config
from mrsearch_jax.engine.messages import TILE_TOKENS
from mrsearch_jax.engine.requests import Agent, Generate, UseTool
from mrsearch_jax.engine.stops import stop_table
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.decoder import abstract_decoder
from mrsearch_jax.model.shapes import forward_operations, read_shapes
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.perf.profiling import TimedSampler, peak_operations_per_second, trace_folder, tracing
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.stopping import protected
from mrsearch_jax.sizing.choice import Hardware, sized
from mrsearch_jax.step.compiled_step import CompiledStep
from mrsearch_jax.step.parts import TracedParts
from mrsearch_jax.step.rollouts import Groups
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
    """docs/performance.md defines the figures. With `shapes`, the model is random, and nothing is downloaded."""
    groups, fields, delay = _read_workload(path)
    # Rows with room for two of the longest rollouts, as a run's usually have.
    if shapes:
        fields |= {"model": shapes, "dtype": "auto"}
    fields["engine"]["micro_batch_tokens"] = max(
        min(2 * fields["context_tokens"], _LONGEST_ROW), make_config(fields, overrides).context_tokens
    )
    config, profile = changed(make_config(fields, overrides)), trace_folder(profile)
    check_trainable(changed(config, {"data": {"train": str(path)}}))
    if shapes:
        config = sized(config, architecture := read_shapes(shapes), Hardware.found())
        abstract = abstract_decoder(architecture, mesh := make_mesh(**config.mesh), config)
        load = functools.partial(random_weights, abstract, mesh, config.seed)
    else:
        model = Model(config.model, config, SearchTask(config).vocabulary(), training=True)
        config, mesh, abstract, load = model.config, model.mesh, model.abstract, functools.partial(model.load)
    known = abstract.architecture.known_tokens
    sampler = TimedSampler(config, mesh, (), stop_table([" "] * known, (), ()))  # nothing ends a turn early
    trainer = CompiledStep(sampler, abstract, TracedParts(config, config.agent.max_turns))
    trainer.start_from(load())
    agents = _agents(groups, known, delay, config.seed)

    start = time.perf_counter()
    memory = trainer.program.compiled.memory_analysis()
    compile_seconds = time.perf_counter() - start
    with tracing(profile):
        times = [time.perf_counter()]
        rollouts, metrics = protected(lambda: trainer(1, agents, lambda: times.append(time.perf_counter())))
        end = time.perf_counter()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds = {"step": end - times[0], "compile": compile_seconds, "sample": times[-1] - times[0]}
    seconds |= {"update": end - times[-1], **sampler.seconds}

    calls = [call for rollout in rollouts for call in rollout.calls]
    sampled = sum(multihost.gather(sum(call.tokens for call in calls)))
    trained = sum(multihost.gather(sum(call.tokens for call in calls if call.advantage)))
    prefilled, in_rows = metrics["prefilled_tokens"], metrics["trained_row_tokens"]
    per_token, per_logits = forward_operations(abstract.architecture)
    passes = 2 if config.lora.rank else 3  # LoRA needs no gradient of the weights
    operations = per_token * (prefilled + sampled + passes * in_rows) + per_logits * (sampled + passes * trained)
    peak = peak_operations_per_second(mesh, abstract.dtype)
    shards, layout = mesh.shape["data"], sampler.layout
    shares = {
        "prefill_useful": prefilled / max(metrics["prefill_passes"] * shards * layout.tiles * TILE_TOKENS, 1),
        "decode_useful": sampled / (metrics["decode_steps"] * shards * layout.slots),
        "update_useful": in_rows / max(metrics["padded_row_tokens"], 1),
        "share_of_peak": operations / seconds["step"] / peak,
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


def _agents(groups: list[dict[str, Any]], known: int, delay: float, seed: int) -> Groups:
    """They keep to the workload's lengths, with random prompts and search results."""

    def environment(fillers: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        time.sleep(delay)
        return fillers

    def agent(context: tuple[int, ...], rollout: dict[str, Any], rng: np.random.Generator) -> Agent[None]:
        last_calls = {}
        for turn in rollout["turns"]:
            last_calls[turn["episode"]] = call = yield Generate(context, turn["generate"], episode=turn["episode"])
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
    """Its groups, the config fields that they imply, and the seconds that each search takes."""
    try:
        workload = json.loads(path.read_bytes())
        groups = workload["groups"]
        rollouts = [rollout for group in groups for rollout in group["rollouts"]]
        turns = [turn for rollout in rollouts for turn in rollout["turns"]]
        sizes = {len(group["rollouts"]) for group in groups}
        episodes = {len([float(reward) for reward in rollout["rewards"]]) for rollout in rollouts}
        if len(sizes) != 1 or len(episodes) != 1:
            raise ValueError("every group needs the same number of rollouts, and every rollout of rewards")
        positive = [group["prompt"] for group in groups] + [n for t in turns for n in (t["generate"], t["append"] + 1)]
        if any(type(n) is not int or n < 1 for n in positive) or any(
            t["episode"] not in range(*episodes) for t in turns
        ):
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
