"""One MR-Search training step on workload.json, in PyTorch and transformers.

The step is organised as the authors' trainer organises it: every turn reads the whole
context again, old log-probabilities are recomputed, and every row is trained on. It is kinder
than that trainer in three ways: generation stops at the turn's length, training rows carry
no padding, and there is no pass through a reference model. It lacks that trainer's
GPU-only inference engine, so it is a baseline for CPU comparisons.

    python torch_baseline.py [WORKLOAD [SHAPES]]     # prints seconds per phase as JSON

With SHAPES, such as Qwen/Qwen2.5-3B, the weights are random. On a GPU they are float32, and products are bfloat16.
"""

import json
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel


@dataclass
class Rollout:
    tokens: list[int]
    turns: list[dict[str, int]]
    advantages: list[float]
    trained: dict[int, float] = field(default_factory=dict)  # token position -> advantage


def filler(length: int) -> list[int]:
    return torch.randint(100, 40_000, (length,)).tolist()


def make_rollouts(workload: dict) -> list[Rollout]:
    rollouts = []
    for group in workload["groups"]:
        prompt = filler(group["prompt"])
        rewards = torch.tensor([r["rewards"] for r in group["rollouts"]], dtype=torch.float32)
        relative = rewards - (rewards.sum(0) - rewards) / (len(rewards) - 1)
        advantages = relative.flip(1).cumsum(1).flip(1).tolist()
        rollouts += [Rollout(list(prompt), r["turns"], a) for r, a in zip(group["rollouts"], advantages, strict=True)]
    return rollouts


@torch.no_grad()
def sample(model: PreTrainedModel, rollouts: list[Rollout]) -> None:
    for index in range(max(len(r.turns) for r in rollouts)):
        active = [r for r in rollouts if index < len(r.turns)]
        width = max(len(r.tokens) for r in active)
        ids = torch.tensor([[0] * (width - len(r.tokens)) + r.tokens for r in active])
        mask = torch.tensor([[0] * (width - len(r.tokens)) + [1] * len(r.tokens) for r in active])
        longest = max(r.turns[index]["generate"] for r in active)
        output = model.generate(
            ids,
            attention_mask=mask,
            do_sample=True,
            top_k=0,
            pad_token_id=0,
            min_new_tokens=longest,
            max_new_tokens=longest,
        )
        for rollout, row in zip(active, output[:, width:].tolist(), strict=True):
            turn, start = rollout.turns[index], len(rollout.tokens)
            for position in range(start, start + turn["generate"]):
                rollout.trained[position] = rollout.advantages[turn["episode"]]
            rollout.tokens += row[: turn["generate"]] + filler(turn["append"])


def log_probs(model: PreTrainedModel, rollout: Rollout) -> torch.Tensor:
    ids, positions = torch.tensor(rollout.tokens), torch.tensor(list(rollout.trained))
    logits = model(ids[None], use_cache=False).logits[0, positions - 1]
    return logits.log_softmax(-1).gather(1, ids[positions, None])[:, 0]


def update(model: PreTrainedModel, rollouts: list[Rollout], old: list[torch.Tensor]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    token_count = sum(len(r.trained) for r in rollouts)
    for rollout, old_log_probs in zip(rollouts, old, strict=True):
        advantage = torch.tensor(list(rollout.trained.values()))
        ratio = (log_probs(model, rollout) - old_log_probs).exp()
        surrogate = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        (-surrogate.sum() / token_count).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def random_model(name: str) -> PreTrainedModel:
    from mrsearch_jax.pretrained.hugging_face import read_shapes

    a = read_shapes(name)
    sizes = {"num_hidden_layers": a.layers, "hidden_size": a.width, "intermediate_size": a.mlp_width}
    sizes |= {"num_attention_heads": a.heads, "num_key_value_heads": a.kv_heads, "head_dim": a.head_width}
    family = a.model_types[0]
    config = AutoConfig.for_model(family, vocab_size=a.vocabulary, tie_word_embeddings=a.tied_head, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def main(path: Path, shapes: str = "") -> None:
    workload = json.loads(path.read_text())
    torch.manual_seed(0)
    torch.set_default_device("cuda" if (on_gpu := torch.cuda.is_available()) else "cpu")
    if shapes:
        model = random_model(shapes)
    else:
        model = AutoModelForCausalLM.from_pretrained(workload["model"], dtype=getattr(torch, workload["dtype"]))
    model, rollouts = model.to(torch.get_default_device()), make_rollouts(workload)

    autocast = torch.autocast(torch.get_default_device().type, torch.bfloat16, enabled=on_gpu and bool(shapes))
    start = now()
    with autocast:
        sample(model, rollouts)
    sampled = now()
    with autocast, torch.no_grad():
        old = [log_probs(model, r) for r in rollouts]
    scored = now()
    with autocast:
        update(model, rollouts, old)
    end = now()

    seconds = {"sample": sampled - start, "rescore": scored - sampled, "update": end - scored, "step": end - start}
    print(json.dumps({"tokens": sum(len(r.tokens) for r in rollouts)} | {k: round(v, 1) for k, v in seconds.items()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("workload.json"), *sys.argv[2:])
