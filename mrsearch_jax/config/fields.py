"""Every config field with its default and its limits."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.config.resolver import check_name, is_import_path
from mrsearch_jax.data.records import DATA_SUFFIX
from mrsearch_jax.endpoints.options import HostedOptions, JudgeOptions, is_hosted, parse_address
from mrsearch_jax.envs.options import GAMES, EnvOptions
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import expand_home
from mrsearch_jax.search import SearchOptions, check_spec
from mrsearch_jax.search.retriever import MAX_TOP_K

# The fields that name a part, with their built-in names. Each also takes an import path or an object.
SEAMS = {
    "agent.name": ("",),
    "agent.tools": ("", "search"),
    "reward": ("em", "f1", "judge"),
    "search": (),
    "world": ("relations", "fork", "doors"),
    "env.name": ("", *GAMES),
    "warm_start.teacher": ("", "search_once"),
    "credit.estimator": ("rloo", "grpo", "mt_grpo", "gigpo", "gae"),
    "ppo.loss": ("ppo",),
    "optimizer.name": ("adamw",),
    "optimizer.schedule": ("constant", "linear", "cosine"),
}


def default_config() -> ConfigDict:
    """The paper's method with small batches. A config file starts from this and changes what it needs."""
    fields: dict[str, Any] = {
        "model": "",  # a hub id, a Hugging Face folder, a workdir, or "tiny" (random weights, for the generated world)
        "reference_model": "",  # a frozen model with the same tokenizer; empty means the policy as RL found it
        "search": "",  # an index folder or a server's URL; empty builds an index of data.corpus in the workdir
        "search_name": "",  # stands for a server's address in the names of a sweep's runs, so that it may move
        "seed": 0,
        "steps": 300,
        "questions_per_step": 8,
        "group_size": 5,  # G: meta-episodes per question
        "episodes": 3,  # N: attempts in a meta-episode
        "gamma": 1.0,  # how much of a later episode's advantage an earlier one shares
        "reward": "em",  # or "f1", or "judge"
        "silence_may_pay": False,  # let an episode without an answer earn more than its group's worst answer
        "resample": 0,  # a group whose rewards all agree gives way to a fresh question, at most so many times
        "context_tokens": 8192,
        "deterministic": False,  # wait for every search, so that a run repeats and resumes exactly
        "dtype": "auto",  # of compute; "auto" is float32 on CPU and bfloat16 elsewhere
        "eval_every": 50,  # the first and last steps are evaluated too; 0 means only those
        "checkpoint_every": 10,
        "keep_checkpoints": 3,
        "keep_best": "",  # such as "eval/em": also keep the checkpoint where that is highest; after a "-", lowest
        "wandb_project": "",  # also log the metrics to this project of Weights & Biases
        "logged_trajectories": 8,  # per step
        "max_futile_steps": 10,  # stop after so many steps in a row that cannot have taught anything; 0 never does
        "code_timeout": 300.0,  # the seconds that one call of your own code may take; 0 is no limit
        "allow_code_change": False,  # resume although your own code has been edited
        "options": {},  # your own settings, under any names
        "world": "relations",  # the generated world behind the sources world:train, world:test and world:corpus
        "data": {
            "train": "",  # comma-separated sources of questions
            "eval": "",
            "eval_limit": 0,  # during training, evaluate only the first so many of each source; 0 means all
            "corpus": "",  # indexed on first use
        },
        "agent": {
            "name": "",  # empty means MR-Search, or LaMer in a game
            "tools": "search",  # comma-separated
            "max_turns": 3,  # model calls per episode; the answer takes one
            "turn_tokens": 1024,  # the most that one call may write
            "top_k": 3,  # passages per search
            "observation_tokens": 1024,
            "memory": "all",  # which earlier episodes the model sees: "all", "last" or "none"
            "use_search": True,  # without it, a search is an invalid action
            "separate_reflection": False,  # a call of its own between episodes
            "reveal_outcome": False,  # tell the model whether its last episode succeeded
            "stop_on_success": False,
        },
        "chat": {"template": "", "system": ""},  # Jinja or "plain", and a system prompt; empty keeps the model's own
        "prompts": dataclasses.asdict(Prompts()),
        "sampling": {"temperature": 1.0, "top_p": 1.0, "top_k": 0},
        "eval_sampling": {"temperature": 0.0, "top_p": 1.0, "top_k": 0},  # temperature 0 is greedy
        "eval_episodes": 0,  # 0 means as many as in training
        "eval_samples": 1,  # rollouts of each question, for a majority vote; give eval_sampling a temperature
        "eval_agreement": 0,  # stop once so many answers in a row agree; 0 plays every episode
        "eval_reward": False,  # call the judge, or a reward of your own, in evaluations too, and report it
        "env": dataclasses.asdict(EnvOptions()),
        # docs/equations.md defines these.
        "credit": {
            "estimator": "rloo",  # or "grpo", "mt_grpo", "gigpo", or "gae", which learns a critic
            "invalid_penalty": 0.0,  # for a response that does not parse
            "explore_episodes": 0,  # rloo: so many first episodes have their own reward masked
            "outcome_weight": 1.0,  # mt_grpo
            "step_gamma": 0.95,  # gigpo: the discount within an episode
            "step_weight": 1.0,  # gigpo
            "returns": "code",  # gigpo: as LaMer's "code" computes them, or its "paper"
            "normalize": False,  # gigpo: divide by standard deviations
            "gae_lambda": 1.0,
        },
        "critic": {"learning_rate": 1e-5, "clip": 0.5},
        "lora": {"rank": 0, "alpha": 32.0},  # rank 0 trains every weight
        "ppo": {
            "loss": "ppo",
            "epochs": 1,  # passes over a step's rollouts
            "mini_batches": 2,  # optimiser updates per pass
            "mini_batch_calls": 0,  # above 0, there is instead an update for every so many model calls
            "clip_low": 0.2,
            "clip_high": 0.2,
            "dual_clip": 3.0,
            "kl_weight": 0.0,  # of the divergence from reference_model
            "entropy_weight": 0.0,
            "average": "token",  # weigh each "token" alike, or each "rollout"
        },
        "optimizer": {
            "name": "adamw",
            "learning_rate": 1e-6,
            "schedule": "constant",  # "linear" and "cosine" fall to 0 over `steps`
            "warmup_steps": 0,  # the rate rises over so many first steps
            **{"b1": 0.9, "b2": 0.999, "weight_decay": 0.01, "max_grad_norm": 1.0},
        },
        "warm_start": {
            **{"steps": 0, "batch_size": 8, "learning_rate": 1e-5},
            "teacher": "",  # empty means the task's own; or "search_once", or a file of traces
            "min_reward": 1.0,  # of a trace's last episode
            "episodes": 0,  # that a teacher demonstrates; 0 means as many as RL plays
        },
        "mesh": {"data": 0, "model": 1},  # data = 0 takes the remaining devices
        # These change speed and memory, and results only by rounding. Sizes are per data shard.
        "engine": {
            "slots": 16,  # rollouts that decode at once
            "page_tokens": 16,
            "prefill_tokens": 128,  # per forward pass
            "micro_batch_tokens": 0,  # the length of a packed row; 0 means context_tokens, or twice that if split
            "cache_tokens": 0,  # that the page pool holds, and at least one context; 0 means one for every slot
            "remat": True,  # recompute each layer in the backward pass
            "drop_zero_advantage": True,
            "kernels": True,  # fused attention on TPU and GPU; False uses the plain implementation everywhere
            # These four have been lowered for TPU but not compiled, unlike their defaults. See docs/tpu.md.
            "split_rows": False,  # give each device a training row of its own, in place of a share of each layer
            "skip_blocks": False,  # the TPU's training kernel leaves out the blocks of other segments
            "mixed_passes": False,  # prefill within the passes that decode
            "cache_kernel": "paged",  # on a TPU; or "two_cores", for v4 and v5p; or "ragged", which prefills too
        },
        "hosted": dataclasses.asdict(HostedOptions()),
        "judge": dataclasses.asdict(JudgeOptions()),
        "search_options": dataclasses.asdict(SearchOptions()),
    }
    for seam in SEAMS:
        *section, name = seam.split(".")
        place = fields[section[0]] if section else fields
        place[name] = FieldReference(place[name], field_type=object)
    config = ConfigDict(fields).lock()
    config.options.unlock()
    return config


_SECTIONS = dict([*EnvOptions.specs("env."), *HostedOptions.specs("hosted."), *JudgeOptions.specs("judge.")])
_CHOICES = {
    "credit.returns": ("code", "paper"),
    "dtype": ("auto", "float32", "bfloat16"),
    "agent.memory": ("all", "last", "none"),
    "ppo.average": ("token", "rollout"),
    "engine.page_tokens": (4, 8, 16, 32, 64, 128),
    "engine.cache_kernel": ("paged", "two_cores", "ragged"),
}
# Numbers that are not listed here may be anything from 0 up.
_AT_LEAST = {
    **dict.fromkeys(("questions_per_step", "group_size", "episodes", "checkpoint_every", "keep_checkpoints"), 1),
    **dict.fromkeys(("agent.max_turns", "agent.turn_tokens", "agent.top_k", "agent.observation_tokens"), 1),
    **dict.fromkeys(("ppo.mini_batches", "ppo.dual_clip", "warm_start.batch_size", "mesh.model"), 1),
    **dict.fromkeys(("engine.slots", "engine.prefill_tokens", "eval_samples", "ppo.epochs"), 1),
    **dict.fromkeys(("sampling.temperature", "sampling.top_p", "eval_sampling.top_p", "optimizer.max_grad_norm"), 1e-3),
    "context_tokens": 16,
}
_AT_MOST = {
    **dict.fromkeys(("gamma", "sampling.top_p", "eval_sampling.top_p", "ppo.clip_low"), 1),
    **dict.fromkeys(("credit.step_gamma", "credit.gae_lambda"), 1),
    **dict.fromkeys(("optimizer.b1", "optimizer.b2"), 0.999999),
    **dict.fromkeys(("context_tokens", "engine.micro_batch_tokens", "questions_per_step"), 2**20),
    **dict.fromkeys(("group_size", "episodes", "agent.max_turns", "eval_episodes", "eval_samples", "lora.rank"), 1024),
    "warm_start.episodes": 1024,
    "agent.top_k": MAX_TOP_K,
    **dict.fromkeys(("resample", "ppo.epochs"), 100),
    "engine.cache_tokens": 2**26,
    "seed": 2**31 - 1,
}


def check_values(config: ConfigDict) -> None:
    for name, value in flatten(config.to_dict()):
        if name.startswith("options."):
            continue
        if name in SEAMS and name != "search" and not (name == "warm_start.teacher" and is_traces(value)):
            for spec in listed(value) if name == "agent.tools" else [value]:
                check_name(name, spec, SEAMS[name])
        if name in _SECTIONS:
            _SECTIONS[name].check(f"config.{name}", value)
        if name in _CHOICES and value not in _CHOICES[name]:
            raise UserError(f"config.{name} must be one of {', '.join(map(str, _CHOICES[name]))}, not {value!r}")
        low, high = _AT_LEAST.get(name, 0), _AT_MOST.get(name, math.inf)
        if isinstance(value, int | float) and not (low <= value <= high and value != math.inf):
            limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise UserError(f"config.{name} must be {limits}, not {value}")
    if config.eval_agreement == 1:
        raise UserError("config.eval_agreement must be 0, or at least 2 answers")
    if config.eval_samples > 1 and not config.eval_sampling.temperature:
        raise UserError(
            "config.eval_samples is above 1, but greedy samples are all alike: set eval_sampling.temperature"
        )
    Prompts(**config.prompts)
    EnvOptions(**config.env)
    SearchOptions(**config.search_options)
    HostedOptions(**config.hosted)
    JudgeOptions(**config.judge)
    if is_hosted(config.reference_model):
        raise UserError("config.reference_model cannot be a hosted model, which gives no log-probabilities of a text")
    if is_hosted(config.model):
        parse_address(config.model, "config.model")
    if config.search and not is_own_retriever(config.search):
        check_spec(config.search)


def listed(specs: Any) -> list[Any]:
    """Of a field that takes several parts: as a list, or with commas between."""
    if isinstance(specs, str):
        return [spec.strip() for spec in specs.split(",") if spec.strip()]
    return list(specs) if isinstance(specs, list | tuple) else [specs]


def is_own_retriever(search: Any) -> bool:
    return not isinstance(search, str) or (is_import_path(search) and not expand_home(search).exists())


def is_traces(teacher: Any) -> bool:
    return isinstance(teacher, str) and bool(DATA_SUFFIX.search(teacher))


def flatten(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def check_trainable(config: ConfigDict) -> None:
    """What training needs beyond what evaluation does."""
    if not config.model:
        raise UserError("config.model is empty: name a hub id or a folder with --config.model=NAME")
    if is_hosted(config.model):
        raise UserError(
            "config.model is hosted, and training needs weights. To learn from it, `mrsearch eval --out=FOLDER` it, "
            "and train another model with --config.warm_start.teacher=FOLDER/trajectories.jsonl"
        )
    if not (config.data.train or config.env.name):
        raise UserError("config.data.train is empty: name your questions with --config.data.train=FILE")
    if config.group_size < 2 and config.credit.estimator in ("rloo", "grpo", "mt_grpo", "gigpo"):
        raise UserError("config.group_size must be at least 2: each rollout's baseline is the mean of the others")
    if 0 < config.engine.micro_batch_tokens < config.context_tokens:
        raise UserError(
            f"config.engine.micro_batch_tokens must be 0 or at least context_tokens, {config.context_tokens}"
        )
    if config.keep_best and not config.keep_best.startswith(("eval/", "-eval/")):
        raise UserError(
            f"config.keep_best must name a score of the evaluation, such as eval/em, not {config.keep_best!r}"
        )
    if config.resample and config.group_size < 2:
        raise UserError("config.resample needs groups of at least 2, whose rewards can differ")
    if config.credit.explore_episodes >= config.episodes:
        raise UserError(f"config.credit.explore_episodes must be below config.episodes, {config.episodes}")
    if config.ppo.mini_batches > config.questions_per_step and not config.ppo.mini_batch_calls:
        raise UserError(
            f"config.ppo.mini_batches ({config.ppo.mini_batches}) exceeds "
            f"config.questions_per_step ({config.questions_per_step})"
        )
