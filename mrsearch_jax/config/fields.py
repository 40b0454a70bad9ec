"""The whole config, as the package reads it: typed and frozen. Users write a `ConfigDict` with the same fields."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ml_collections import ConfigDict, FieldReference

from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.config import sections
from mrsearch_jax.config.engine import EngineOptions, MeshOptions
from mrsearch_jax.config.resolver import is_import_path
from mrsearch_jax.data.records import DATA_SUFFIX
from mrsearch_jax.endpoints.options import HostedOptions, JudgeOptions
from mrsearch_jax.envs.options import EnvOptions
from mrsearch_jax.runtime.paths import expand_home
from mrsearch_jax.schema import (
    CURVE,
    EVALUATION,
    LOGGING,
    MODEL,
    ROLLOUTS,
    SPEED,
    TRAINING,
    WARM_START,
    Section,
    Spec,
    field,
)
from mrsearch_jax.search import SearchOptions


@dataclass(frozen=True)
class Config(Section):
    """The defaults are the paper's method with small batches."""

    model: str = field(
        "", "A hub id, a Hugging Face folder, a workdir, or `tiny` (random weights).", file=True, affects=MODEL
    )
    dtype: str = field(
        "auto",
        "The type of compute. `auto` is bfloat16, but float32 on a CPU or a pre-Ampere GPU. In `float32`, matmuls "
        "are not rounded to a shorter type on any device.",
        choices=("auto", "float32", "bfloat16"),
        affects=MODEL | EVALUATION,
    )
    reference_model: str = field(
        "",
        "A frozen model with the same tokenizer. Empty means the policy as RL found it.",
        file=True,
        affects=TRAINING,
    )
    search: Any = field(
        "",
        "An index folder, a server's URL or your own retriever. Empty indexes `data.corpus` in the workdir.",
        parts=(),
        file=True,
        recorded=True,
        affects=ROLLOUTS,
    )
    search_name: str = field("", "In a sweep, the name of a server that does not say what it holds.", affects=LOGGING)
    world: Any = field(
        "relations",
        "The generated world behind `world:train`, `world:test` and `world:corpus`.",
        parts=("relations", "fork", "doors"),
        affects=ROLLOUTS,
    )
    seed: int = field(0, "The seed of every random choice.", le=2**31 - 1, affects=ROLLOUTS)
    steps: int = field(
        300, "The steps of RL. A resume may raise it, unless the schedule reads it.", traced=True, affects=TRAINING
    )
    questions_per_step: int = field(8, "Q: the questions of a step.", ge=1, le=2**20, affects=TRAINING)
    group_size: int = field(5, "G: the meta-episodes of a question.", ge=1, le=1024, affects=TRAINING)
    episodes: int = field(3, "N: the attempts in a meta-episode.", ge=1, le=1024, affects=WARM_START | TRAINING)
    gamma: float = field(1.0, "How much of a later episode's advantage an earlier one shares.", le=1, affects=TRAINING)
    reward: Any = field(
        "em",
        "The reward of an episode's answer.",
        parts=("em", "f1", "unicode_em", "unicode_f1", "judge", "none"),
        affects=TRAINING | EVALUATION,
    )
    group_reward: Any = field(
        "", "Your own reward for each of a question's rollouts, which sees them all.", parts=("",), affects=TRAINING
    )
    silence_may_pay: bool = field(
        False, "Let an episode without an answer earn more than its group's worst answer.", affects=TRAINING
    )
    resample: int = field(
        0,
        "A group whose rewards all agree gives way to a fresh question, at most so many times.",
        le=100,
        affects=TRAINING,
    )
    context_tokens: int = field(8192, "The longest context.", ge=16, le=2**20, affects=ROLLOUTS)
    deterministic: bool = field(
        False, "Wait for every search, so that a run repeats and resumes exactly.", affects=CURVE
    )

    eval_every: int = field(
        50, "The steps between evaluations. The first and last are always evaluated.", affects=CURVE
    )
    eval_episodes: int = field(
        0, "The attempts in an evaluation. 0 means as many as in training.", le=1024, affects=EVALUATION
    )
    eval_samples: int = field(
        1, "The rollouts of each question, for a majority vote.", ge=1, le=1024, affects=EVALUATION
    )
    eval_agreement: int = field(
        0, "Stop once so many answers in a row agree. 0 plays every episode.", affects=EVALUATION
    )
    eval_reward: bool = field(
        False, "Report the reward in evaluations even if every question has a gold answer.", affects=CURVE
    )

    checkpoint_every: int = field(10, "The steps between checkpoints.", ge=1, affects=LOGGING)
    keep_checkpoints: int = field(3, "The latest checkpoints that are kept, beside the first.", ge=1, affects=LOGGING)
    keep_best: str = field(
        "",
        "Also keep the checkpoint where this score, such as `eval/em`, is highest; after a `-`, lowest.",
        affects=LOGGING,
    )
    wandb_project: str = field("", "Also log to this project of Weights & Biases.", sensitive=True, affects=LOGGING)
    logged_trajectories: int = field(8, "The trajectories that each step stores.", affects=LOGGING)
    max_futile_steps: int = field(
        10,
        "Stop after so many steps in a row that teach nothing, or in which a tool mostly fails. 0 never does.",
        affects=LOGGING,
    )
    code_timeout: float = field(
        300.0, "The seconds that one call of your own code may take. 0 is no limit.", affects=SPEED
    )
    allow_code_change: bool = field(
        False, "Resume, or reuse in a sweep, a run whose code has changed.", affects=LOGGING
    )
    file: str = field(
        "", "Your config's own file, which `load_config` notes here.", file=True, recorded=True, affects=LOGGING
    )

    data: sections.DataOptions = sections.DataOptions()
    agent: sections.AgentOptions = sections.AgentOptions()
    chat: sections.ChatOptions = sections.ChatOptions()
    prompts: Prompts = Prompts()
    env: EnvOptions = EnvOptions()
    sampling: sections.SamplingOptions = sections.SamplingOptions()
    eval_sampling: sections.EvalSamplingOptions = sections.EvalSamplingOptions()
    credit: sections.CreditOptions = sections.CreditOptions()
    critic: sections.CriticOptions = sections.CriticOptions()
    lora: sections.LoraOptions = sections.LoraOptions()
    ppo: sections.PpoOptions = sections.PpoOptions()
    optimizer: sections.OptimizerOptions = sections.OptimizerOptions()
    warm_start: sections.WarmStartOptions = sections.WarmStartOptions()
    mesh: MeshOptions = MeshOptions()
    engine: EngineOptions = EngineOptions()
    hosted: HostedOptions = HostedOptions()
    judge: JudgeOptions = JudgeOptions()
    search_options: SearchOptions = SearchOptions()
    options: ConfigDict = dataclasses.field(default_factory=ConfigDict)  # the user's own settings, under any names

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"options": self.options.to_dict()}

    @property
    def search_depth(self) -> int:
        """The most passages that one search has to rank: its own, and those that the rollout has already seen."""
        searches = max(self.episodes, self.eval_episodes) * self.agent.max_turns
        return self.agent.top_k * (searches if self.agent.unseen_passages else 1)

    @property
    def schedule_spans_steps(self) -> bool:
        """Whether a built-in schedule falls over `steps`, so that a longer run is no continuation of a shorter one."""
        return self.optimizer.schedule in ("linear", "cosine")


AnyConfig: TypeAlias = Config | ConfigDict
SPECS = dict(Config.specs())
_OPTION = Spec(None, "A setting of your own code.", ROLLOUTS)


def spec_of(name: str) -> Spec:
    """Returns the declaration of a field. An option of the user's may affect anything that their code takes part in."""
    return _OPTION if name.startswith("options.") else SPECS[name]


def default_config() -> ConfigDict:
    """Returns the paper's method with small batches. A config file starts from this and changes what it needs."""
    parts = {name: spec.default for name, spec in SPECS.items() if spec.parts is not None}
    untyped = {name: FieldReference(default, field_type=object) for name, default in parts.items()}
    config = ConfigDict(Config().with_values(untyped).to_dict()).lock()
    config.options.unlock()
    return config


def freeze(config: AnyConfig) -> Config:
    """Returns the typed form of a `ConfigDict` that `make_config` or `load_config` has made."""
    fields = config.to_dict()
    return Config.from_dict(fields | {"options": ConfigDict(fields["options"])})


def listed(specs: Any) -> list[Any]:
    """Returns the items of a field that takes several, as a list or with commas between."""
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
