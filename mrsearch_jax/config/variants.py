"""The methods and baselines of the two papers, each as a change to any config: `--config=demo:mt_grpo`.

docs/reproducing.md says which definition we use where a paper leaves it open.
"""

from collections.abc import Callable

from ml_collections import ConfigDict

from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.errors import UserError

Variant = Callable[[ConfigDict], None]


def unchanged(config: ConfigDict) -> None:
    """The config's own method."""


def gamma_0(config: ConfigDict) -> None:
    config.gamma = 0.0


def exploration(config: ConfigDict) -> None:
    """Of four episodes, the first two earn only what they add to the last two."""
    config.episodes, config.credit.explore_episodes = 4, 2


def step_level(config: ConfigDict) -> None:
    """Each episode is one search and a provisional answer. There are as many as an episode had calls."""
    config.episodes, config.agent.max_turns = config.agent.max_turns, 2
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
    config.episodes, config.credit.estimator = 1, "grpo"


def search_r1_matched(config: ConfigDict) -> None:
    """One episode with all the calls of a meta-episode."""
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
    """As many episodes as LaMer plays, each on its own. It is tested on as many fresh attempts."""

    def variant(config: ConfigDict) -> None:
        config.group_size *= config.episodes
        config.eval_episodes, config.episodes, config.credit.estimator = config.episodes, 1, estimator
        _forget(config)

    return variant


def react(config: ConfigDict) -> None:
    config.steps = 0
    _forget(config)


def reflexion(config: ConfigDict) -> None:
    config.steps = 0


def memory(mode: str) -> Variant:
    return lambda config: config.env.update(memory=mode)


def _forget(config: ConfigDict) -> None:
    config.agent.separate_reflection, config.env.memory = False, "none"


def _reword(config: ConfigDict, **prompts: str) -> None:
    """Prompts that the config has set itself stay."""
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
    variants = GAME_VARIANTS if config.env.name else SEARCH_VARIANTS
    if name not in variants:
        raise UserError(f"this config has no variant {name!r}; it has: {', '.join(variants)}")
    variants[name](config)
