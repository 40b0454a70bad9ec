"""A line that explains each metric. docs/training.md has the same names."""

import re

# A capital word in a name stands for any text, which fills the {} of its line.
_LINES = {
    "reward": "The mean reward over all episodes.",
    "reward_episode_K": "The mean reward of episode {}.",
    "em": "Exact match of the rollouts' final answers, whatever the reward.",
    "success": "The share of trials won.",
    "searches": "Searches per rollout.",
    "searches_episode_K": "Searches in episode {}, on average.",
    "tokens": "Sampled tokens per rollout.",
    "tokens_episode_K": "Sampled tokens in episode {}, on average.",
    "episodes": "Episodes played per rollout.",
    "calls/TOOL": "Calls of {} per rollout.",
    "failed_share/TOOL": "The share of the calls of {} that raised an exception or ran out of time.",
    "signal/NAME": "The mean of the signal {}, over the calls that carry it.",
    "invalid_share": "The share of actions that did not parse.",
    "overflow_share": "The share of rollouts that filled their context.",
    "cut_share": "The share of calls that hit their token limit.",
    "unanswered_share": "The share of episodes without an answer.",
    "recall": "The share of rollouts whose passages, as the model saw them, held a gold answer.",
    "repeated_share": "The share of searches that repeat an earlier query of their rollout.",
    "no_hits_share": "The share of searches that found no passage.",
    "shortened_share": "The share of passages that were shortened before the model saw them.",
    "fixed_share": "The share of rollouts whose first episode was wrong, and whose final answer was right.",
    "broken_share": "The share of rollouts whose first episode was right, and whose final answer was wrong.",
    "zero_advantage_share": "The share of groups whose rewards all agree. These teach nothing.",
    "all_right_share": "The share of groups in which every episode was right.",
    "all_wrong_share": "The share of groups in which every episode was wrong.",
    "loss": "It stays near 0 even while the model learns: advantages are centred, and the ratio starts at 1.",
    "loss/NAME": "The metric {}, which the run's own loss reports.",
    "learning_rate": "The learning rate of the step's updates.",
    "resampled_groups": "Groups that were discarded, and drawn again.",
    "grad_norm": "The gradient's norm, before clipping.",
    "skipped_updates": "Updates that were skipped because the gradient was not finite.",
    "clip_share": "The share of tokens that PPO clipped.",
    "kl": "The KL term: how far the policy is from its reference, per token.",
    "sampler_kl": "The k3 estimate of the KL from the sampler, over a step's updates.",
    "critic_loss": "The critic's loss: how far its values are from the returns.",
    "critic_grad_norm": "The norm of the critic's gradient, before clipping.",
    "entropy": "The policy's entropy, per sampled token.",
    "log_prob": "The mean log-probability of a sampled token. A steady fall warns of collapse.",
    "log_prob_gap": "The mean gap between the trainer's and the sampler's log-probabilities. It should be rounding.",
    "log_prob_gap_max": "The largest gap between the trainer's and the sampler's log-probabilities.",
    "seconds": "The step's duration, without compiling or evaluation.",
    "updates": "Optimiser updates in the step.",
    "decode_steps": "Passes of the model that sampled one token for each busy slot.",
    "prefill_passes": "Passes of the model that read prompts or tools' replies.",
    "prefilled_tokens": "Tokens of context that the sampler had to read.",
    "reused_tokens": "Tokens of context that the sampler found in its cache.",
    "trained_rows": "Packed rows that the updates ran on.",
    "trained_row_tokens": "Tokens in the trained rows, without padding.",
    "padded_row_tokens": "Tokens in the trained rows, with padding.",
    "eval/em": "Exact match of the final answers to held-out questions, averaged over data sets. In a game, wins.",
    "eval/f1": "F1 of the final answers to held-out questions, averaged over data sets.",
    "eval/reward": "The mean reward of the last episode on held-out questions, averaged over data sets.",
    "eval/left_out_share": "The share of held-out questions that the scores leave out, because a tool failed on them.",
    "eval/judge": "The judge's mean verdict on the final answers to held-out questions, from 0 to 1.",
    "eval/em_episode_K": "Exact match of episode {}'s own answers to held-out questions.",
    "eval/signal/NAME": "The mean of the signal {} on held-out questions.",
    "eval/NAME/em": "Exact match of the final answers on the data set {}.",
    "eval/NAME/reward": "The mean reward of the last episode on the data set {}.",
    "eval/NAME/gold_count": "The questions of the data set {} that have a gold answer, and that exact match covers.",
    "eval/NAME/count": "The questions of the data set {} on which no tool failed, and that the scores cover.",
}
_PATTERNS = {re.sub("[A-Z]+", "(.+)", name): line for name, line in _LINES.items()}


def explain(metric: str) -> str:
    """Returns the metric's line, or "" if it is unknown."""
    for pattern, line in _PATTERNS.items():
        if match := re.fullmatch(pattern, metric):
            return line.format(*match.groups())
    in_training = metric.startswith("eval/") and metric.count("eval/") == 1 and explain(metric.removeprefix("eval/"))
    return f"{in_training} On held-out questions." if in_training else ""
