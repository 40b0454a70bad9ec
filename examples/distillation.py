"""On-policy distillation: the student samples, and moves towards a frozen teacher on its own tokens.

The teacher here is the finished demo, so run `make demo` first. Any model with the student's tokenizer will do.
"""

import jax

from mrsearch_jax import declare, load_config


@declare(reference=True, all_rows=True)
def reverse_kl(batch, log_probs, config):
    """A policy gradient whose advantage, at each token, is how much likelier the teacher finds it."""
    excess = jax.lax.stop_gradient(log_probs - batch.reference_log_probs)
    return excess * jax.numpy.exp(log_probs - batch.old_log_probs), {"reverse_kl": excess}


def get_config():
    config = load_config("demo")
    config.reference_model = "runs/demo"
    config.ppo.loss = reverse_kl
    return config
