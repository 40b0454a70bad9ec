"""The paper's main run: Qwen2.5-7B on NQ and HotpotQA. For v4-64, v6e-32, v5p-32 or 8 H100s (docs/tpu.md).

docs/launch.md has the command that starts it, with wiki-18 searched on the slice's own chips.
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import default_config

_TESTS = ("nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle")


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "Qwen/Qwen2.5-7B"
    config.data.train = "tfds:mrsearch_nq_hotpotqa:train"
    config.data.eval = ",".join(f"tfds:mrsearch_{name}:test" for name in _TESTS)
    config.data.eval_limit = 512  # `mrsearch eval` scores all 51,713
    config.update(questions_per_step=512, group_size=5, episodes=3, gamma=1.0, reward="em", context_tokens=8192)
    config.update(eval_every=50, checkpoint_every=10)
    config.agent.update(turn_tokens=1024, top_k=3, observation_tokens=1024)
    config.ppo.update(mini_batches=2, clip_low=0.2, clip_high=0.2, kl_weight=0.0, entropy_weight=0.0)
    config.optimizer.update(learning_rate=1e-6, weight_decay=0.01, max_grad_norm=1.0)

    # Where the paper and its released code differ, these follow the paper...
    config.steps = 300  # code: 500
    config.sampling.top_p = 1.0  # code: 0.95
    config.eval_sampling.temperature = 0.0  # code: samples as in training
    # ...and these the code.
    config.agent.max_turns = 3  # the answer is one of them; the paper speaks of 3 searches, which would be 4
    config.ppo.average = "token"  # over the mini-batch, where the code takes 4 rollouts at a time; paper: "rollout"
    config.ppo.dual_clip = 3.0  # the paper shows none, which a very large value gives

    # The mesh, the slots and remat are chosen from the devices.
    config.engine.update(page_tokens=128, prefill_tokens=0)  # it reads two tokens for each that it writes
    # The faster paths of docs/tpu.md. `mrsearch check` tries each on the real chips.
    config.engine.update(split_rows=True, skip_blocks=True, mixed_passes=True, cache_kernel="ragged")
    return config
