"""The methods and baselines of the two papers, each as a change to any config: `--config=demo:mt_grpo`.

docs/reproducing.md says which definition we use where a paper leaves it open. One more variant changes the model.
"""

import re
from collections.abc import Callable

from ml_collections import ConfigDict

from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.errors import UserError

Variant = Callable[[ConfigDict], None]

_NEAREST_QWEN_3_5 = {"0.5B": "0.8B", "1.5B": "2B", "3B": "4B", "7B": "9B"}  # by the size of Qwen2.5


def unchanged(config: ConfigDict) -> None:
    """Keeps the config's own method."""


def gamma_0(config: ConfigDict) -> None:
    config.gamma = 0.0


def exploration(config: ConfigDict) -> None:
    """Plays four episodes, of which the first two earn only what they add to the last two."""
    config.episodes = 4
    config.credit.explore_episodes = 2


def step_level(config: ConfigDict) -> None:
    """Makes each episode one search and a provisional answer. There are as many as an episode had calls."""
    config.episodes = config.agent.max_turns
    config.agent.max_turns = 2
    _reword(
        config,
        question="Work out the answer to the question below in steps. In each step, reason between <think> and "
        "</think>, look one thing up with <search>your query</search>, read the results between <information> and "
        "</information>, and give your best answer so far in a few words, like this: <answer>Marie Curie</answer>."
        "\n\nQuestion: {question}",
        reflection="Take the next step: search once more, then give your best answer so far.",
    )


def last_episode(config: ConfigDict) -> None:
    config.agent.memory = "last"


def mt_grpo(config: ConfigDict) -> None:
    config.credit.estimator = "mt_grpo"


def ppo(config: ConfigDict) -> None:
    config.credit.estimator = "gae"


def search_r1(config: ConfigDict) -> None:
    config.episodes = 1
    config.credit.estimator = "grpo"


def search_r1_matched(config: ConfigDict) -> None:
    """Plays one episode with all the calls of a meta-episode."""
    config.agent.max_turns *= config.episodes
    search_r1(config)


def direct(config: ConfigDict) -> None:
    search_r1(config)
    config.agent.update(use_search=False, max_turns=1)
    _reword(
        config,
        question="Answer the question below from what you know. You may reason between <think> and </think>. Then "
        "write the answer alone, in as few words as you can, like this: <answer>Marie Curie</answer>."
        "\n\nQuestion: {question}",
    )


def single_episode(estimator: str) -> Variant:
    """Returns a variant that plays as many episodes as LaMer, each on its own, and tests as many fresh attempts."""

    def variant(config: ConfigDict) -> None:
        config.group_size *= config.episodes
        config.eval_episodes = config.episodes
        config.episodes = 1
        config.credit.estimator = estimator
        _forget(config)

    return variant


def react(config: ConfigDict) -> None:
    config.steps = 0
    _forget(config)


def reflexion(config: ConfigDict) -> None:
    config.steps = 0


def memory(mode: str) -> Variant:
    return lambda config: config.env.update(memory=mode)


def qwen3_5(config: ConfigDict) -> None:
    """Replaces Qwen2.5 by the Qwen3.5 of the nearest size, which is a base model if that was one."""
    found = re.fullmatch(r"Qwen/Qwen2\.5-([\d.]+B)(-Instruct)?", config.model)
    if not found or found[1] not in _NEAREST_QWEN_3_5:
        raise UserError(f"the variant qwen3_5 replaces a Qwen2.5 of up to 7B, not {config.model!r}: set config.model")
    config.model = f"Qwen/Qwen3.5-{_NEAREST_QWEN_3_5[found[1]]}{'' if found[2] else '-Base'}"


def _forget(config: ConfigDict) -> None:
    config.agent.separate_reflection = False
    config.env.memory = "none"


def _reword(config: ConfigDict, **prompts: str) -> None:
    """Replaces those of the prompts that the config has not set itself."""
    config.prompts.update(
        {name: text for name, text in prompts.items() if config.prompts[name] == getattr(Prompts, name)}
    )


_SEARCH = (gamma_0, exploration, step_level, last_episode, mt_grpo, ppo, search_r1, search_r1_matched, direct)
SEARCH_VARIANTS: dict[str, Variant] = {"mr_search": unchanged} | {variant.__name__: variant for variant in _SEARCH}
GAME_VARIANTS: dict[str, Variant] = {
    "lamer": unchanged,
    **{mode: memory(mode) for mode in ("history", "reflections", "both")},
    **{estimator: single_episode(estimator) for estimator in ("gigpo", "grpo", "rloo")},
    "ppo": single_episode("gae"),
    "react": react,
    "reflexion": reflexion,
}


def apply_variant(config: ConfigDict, name: str) -> None:
    variants = (GAME_VARIANTS if config.env.name else SEARCH_VARIANTS) | {"qwen3_5": qwen3_5}
    if name not in variants:
        raise UserError(f"this config has no variant {name!r}; it has: {', '.join(variants)}")
    variants[name](config)
