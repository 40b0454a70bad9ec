"""The checks on a config's values: each field's own limits, and the rules that tie several fields together."""

from mrsearch_jax.config.fields import SPECS, Config, is_own_retriever, is_traces, listed
from mrsearch_jax.config.resolver import check_name
from mrsearch_jax.endpoints.options import is_hosted, parse_address
from mrsearch_jax.errors import UserError
from mrsearch_jax.search import check_spec


def check_values(config: Config) -> None:
    """Raises `UserError` for the first value that no command could use."""
    for name, spec in SPECS.items():
        value = config[name]
        spec.check(f"config.{name}", value)
        if spec.parts and not (spec.file and is_traces(value)):
            for part in listed(value) if spec.several else [value]:
                check_name(name, part, spec.parts)
    if config.eval_agreement == 1:
        raise UserError("config.eval_agreement must be 0, or at least 2 answers")
    if config.eval_samples > 1 and not config.eval_sampling.temperature:
        raise UserError(
            "config.eval_samples is above 1, but greedy samples are all alike: set eval_sampling.temperature"
        )
    if (
        config.reward == "none"
        and not config.env.name
        and (config.agent.reveal_outcome or config.agent.stop_on_success)
    ):
        raise UserError(
            "config.reward is none, so agent.reveal_outcome and agent.stop_on_success have no outcome to go by"
        )
    if config.search_options.on_devices and config.env.name:
        raise UserError("config.search_options.on_devices is for the search tool, which a game does not have")
    if is_hosted(config.reference_model):
        raise UserError("config.reference_model cannot be a hosted model, which gives no log-probabilities of a text")
    if is_hosted(config.model):
        parse_address(config.model, "config.model")
    if config.search and not is_own_retriever(config.search):
        check_spec(config.search)


def check_trainable(config: Config) -> None:
    """Raises `UserError` unless the config has what training needs beyond what evaluation does."""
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
    if not config.lora.store_base and (config.warm_start.steps or not config.lora.rank):
        raise UserError("config.lora.store_base=False needs a lora.rank and no warm start, which trains every weight")
    if config.resample and config.group_size < 2:
        raise UserError("config.resample needs groups of at least 2, whose rewards can differ")
    if config.credit.explore_episodes >= config.episodes:
        raise UserError(f"config.credit.explore_episodes must be below config.episodes, {config.episodes}")
    if config.ppo.mini_batches > config.questions_per_step and not config.ppo.mini_batch_calls:
        raise UserError(
            f"config.ppo.mini_batches ({config.ppo.mini_batches}) exceeds "
            f"config.questions_per_step ({config.questions_per_step})"
        )
