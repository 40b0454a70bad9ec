"""The sections of the config that belong to training. Those of prompts, games, search and endpoints are beside them."""

from dataclasses import dataclass
from typing import Any

from mrsearch_jax.schema import EVALUATION, MODEL, ROLLOUTS, TRAINING, WARM_START, Section, field
from mrsearch_jax.search.base import MAX_TOP_K

_UPDATES = WARM_START | TRAINING


@dataclass(frozen=True)
class DataOptions(Section):
    """The questions and the corpus. docs/data.md lists the formats."""

    train: str = field(
        "", "The sources of training questions.", file=True, several=True, recorded=True, affects=_UPDATES
    )
    curriculum: Any = field(
        "", "Your own choice of each step's questions. Empty shuffles them.", parts=("",), affects=TRAINING
    )
    eval: str = field(
        "", "The sources of held-out questions.", file=True, several=True, recorded=True, affects=EVALUATION
    )
    eval_limit: int = field(
        0, "During training, only so many of each data set are scored. 0 means all.", recorded=True, affects=EVALUATION
    )
    corpus: str = field("", "The passages, which are indexed on first use.", file=True, recorded=True, affects=ROLLOUTS)


@dataclass(frozen=True)
class AgentOptions(Section):
    """The agent, its tools and its budgets."""

    name: Any = field("", "Your own agent. Empty means MR-Search, or LaMer in a game.", parts=("",), affects=ROLLOUTS)
    tools: Any = field(
        "search", "The tools that the model may call.", parts=("", "search", "open"), several=True, affects=ROLLOUTS
    )
    calls: str = field(
        "tags",
        "The model calls tools in our `tags`, or in the `native` format of its chat template.",
        choices=("tags", "native"),
        affects=ROLLOUTS,
    )
    max_turns: int = field(3, "The model calls of an episode. The answer takes one.", ge=1, le=1024, affects=ROLLOUTS)
    turn_tokens: int = field(1024, "The most that one call may write.", ge=1, affects=ROLLOUTS)
    top_k: int = field(3, "The passages of one search.", ge=1, le=MAX_TOP_K, affects=ROLLOUTS)
    observation_tokens: int = field(1024, "The most that a tool's result may take.", ge=1, affects=ROLLOUTS)
    snippet_tokens: int = field(0, "The most that one passage of a search may take. 0 is no limit.", affects=ROLLOUTS)
    unseen_passages: bool = field(False, "A search leaves out what the rollout has been shown.", affects=ROLLOUTS)
    kept_thinking: str = field(
        "",
        "Which earlier thoughts stay in the context. Empty keeps all, or with native calls what the template does.",
        choices=("", "all", "episode", "none"),
        affects=ROLLOUTS,
    )
    memory: str = field(
        "all", "Which earlier episodes the model sees.", choices=("all", "last", "none"), affects=ROLLOUTS
    )
    use_search: bool = field(True, "Without it, a search is an invalid action.", affects=ROLLOUTS)
    separate_reflection: bool = field(False, "Reflect in a call of its own between episodes.", affects=ROLLOUTS)
    reveal_outcome: bool = field(False, "Tell the model whether its last episode succeeded.", affects=ROLLOUTS)
    stop_on_success: bool = field(False, "End the meta-episode at its first success.", affects=ROLLOUTS)


@dataclass(frozen=True)
class ChatOptions(Section):
    """How messages become tokens."""

    template: str = field("", "A Jinja template, or `plain`. Empty keeps the model's own.", affects=MODEL | EVALUATION)
    system: str = field("", "A system prompt. Empty keeps the model's own.", affects=MODEL | EVALUATION)
    thinking: bool = field(False, "Let a model such as Qwen3 think before it acts.", affects=MODEL | EVALUATION)


@dataclass(frozen=True)
class SamplingOptions(Section):
    """How tokens are drawn in training."""

    temperature: float = field(1.0, "What the logits are divided by.", ge=1e-3, affects=TRAINING)
    top_p: float = field(
        1.0, "Draw from the likeliest tokens that have this mass.", ge=1e-3, le=1, off=1, affects=TRAINING
    )
    top_k: int = field(0, "Draw from so many likeliest tokens. 0 means all.", affects=TRAINING)


@dataclass(frozen=True)
class EvalSamplingOptions(SamplingOptions):
    """How tokens are drawn in an evaluation."""

    temperature: float = field(0.0, "What the logits are divided by. 0 is greedy.", off=0, affects=EVALUATION)
    top_p: float = field(1.0, "As `sampling.top_p`.", ge=1e-3, le=1, off=1, affects=EVALUATION)
    top_k: int = field(0, "As `sampling.top_k`.", affects=EVALUATION)


@dataclass(frozen=True)
class CreditOptions(Section):
    """How rewards become advantages. docs/equations.md defines these."""

    estimator: Any = field(
        "rloo",
        "The estimator of advantages. `gae` learns a critic.",
        parts=("rloo", "grpo", "mt_grpo", "gigpo", "gae"),
        affects=TRAINING,
    )
    invalid_penalty: float = field(0.0, "The cost of a response that does not parse.", affects=TRAINING)
    explore_episodes: int = field(0, "rloo: so many first episodes have their own reward masked.", affects=TRAINING)
    outcome_weight: float = field(1.0, "mt_grpo: the weight of the last episode's advantage.", affects=TRAINING)
    step_gamma: float = field(0.95, "gigpo: the discount within an episode.", le=1, affects=TRAINING)
    step_weight: float = field(1.0, "gigpo: the weight of the step-level advantage.", affects=TRAINING)
    returns: str = field(
        "code",
        "gigpo: compute returns as LaMer's code does, or as its paper does.",
        choices=("code", "paper"),
        affects=TRAINING,
    )
    normalize: bool = field(False, "gigpo: divide by standard deviations.", affects=TRAINING)
    gae_lambda: float = field(1.0, "gae: lambda.", le=1, affects=TRAINING)


@dataclass(frozen=True)
class CriticOptions(Section):
    """The critic that the `gae` estimator learns."""

    learning_rate: float = field(1e-5, "The critic's learning rate.", affects=TRAINING)
    clip: float = field(0.5, "How far an update may move a value.", affects=TRAINING)


@dataclass(frozen=True)
class LoraOptions(Section):
    """Low-rank adapters."""

    rank: int = field(0, "The adapters' rank. 0 trains every weight.", le=1024, affects=TRAINING)
    alpha: float = field(32.0, "The adapters are scaled by alpha / rank.", affects=TRAINING)
    store_base: bool = field(
        True, "Without it, checkpoints hold only what is trained, and need `model` beside them.", affects=MODEL
    )


@dataclass(frozen=True)
class PpoOptions(Section):
    """The loss, and how a step's rollouts are split into updates."""

    loss: Any = field("ppo", "The loss of each token.", parts=("ppo",), affects=TRAINING)
    epochs: int = field(1, "The passes over a step's rollouts.", ge=1, le=100, affects=TRAINING)
    mini_batches: int = field(2, "The optimiser's updates in each pass.", ge=1, affects=TRAINING)
    mini_batch_calls: int = field(
        0, "Above 0, there is instead an update for every so many model calls.", affects=TRAINING
    )
    clip_low: float = field(0.2, "The ratio is clipped at 1 less this.", le=1, affects=TRAINING)
    clip_high: float = field(0.2, "The ratio is clipped at 1 plus this.", affects=TRAINING)
    dual_clip: float = field(3.0, "The largest ratio that a negative advantage is weighed by.", ge=1, affects=TRAINING)
    old_log_probs: str = field(
        "auto",
        "Whose log-probabilities the ratio starts from. `auto` is `trainer`, but `sampler` in float32 without a cap.",
        choices=("auto", "sampler", "trainer"),
        affects=TRAINING,
    )
    importance_cap: float = field(
        0.0,
        "Weigh each token by the trainer's probability over the sampler's, up to this (truncated importance sampling).",
        off=0,
        affects=TRAINING,
    )
    kl_weight: float = field(0.0, "The weight of the divergence from the reference.", off=0, affects=TRAINING)
    entropy_weight: float = field(0.0, "The weight of the entropy bonus.", off=0, affects=TRAINING)
    average: str = field(
        "token", "Weigh each token alike, or each rollout.", choices=("token", "rollout"), affects=TRAINING
    )


@dataclass(frozen=True)
class OptimizerOptions(Section):
    """The optimiser of RL. The warm start shares its last four fields."""

    name: Any = field("adamw", "The optimiser.", parts=("adamw",), affects=TRAINING)
    learning_rate: float = field(1e-6, "The peak learning rate.", affects=TRAINING)
    schedule: Any = field(
        "constant",
        "`linear` and `cosine` fall to 0 over `steps`.",
        parts=("constant", "linear", "cosine"),
        affects=TRAINING,
    )
    warmup_steps: int = field(0, "The rate rises over so many first steps.", traced=True, affects=TRAINING)
    b1: float = field(0.9, "Adam's decay of the mean gradient.", le=0.999999, affects=_UPDATES)
    b2: float = field(0.999, "Adam's decay of the mean squared gradient.", le=0.999999, affects=_UPDATES)
    weight_decay: float = field(0.01, "AdamW's weight decay.", affects=_UPDATES)
    max_grad_norm: float = field(1.0, "A gradient is clipped to this norm.", ge=1e-3, affects=_UPDATES)


@dataclass(frozen=True)
class WarmStartOptions(Section):
    """Supervised training on a teacher's meta-episodes, before RL."""

    steps: int = field(0, "Its updates. 0 means no warm start.", affects=MODEL)
    batch_size: int = field(8, "The demonstrations of one update.", ge=1, affects=MODEL)
    learning_rate: float = field(1e-5, "Its peak learning rate.", affects=MODEL)
    teacher: Any = field(
        "",
        "A teacher, or a file of traces. Empty means the task's own.",
        parts=("", "search_once", "second_look", "follow_up"),
        file=True,
        affects=MODEL,
    )
    min_reward: float = field(1.0, "What a trace's last episode must have earned.", affects=MODEL)
    episodes: int = field(0, "The episodes that a teacher shows. 0 means as many as RL plays.", le=1024, affects=MODEL)
