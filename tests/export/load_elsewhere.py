"""`load_elsewhere.py OUT FOLDER...` saves what the transformers on the path makes of each folder."""

import sys

import torch
import transformers

TEXT = "Who wrote “Der Zauberberg” in 1924?\n\n  <tool_call> 語 e\u0301 <search>Mann's</search>" * 8


def load(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], tokenize=False)
    inputs = tokenizer(prompt, return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs, logits_to_keep=8).logits
    tokens = inputs["input_ids"][0].tolist()
    return {
        "tokens": (sorted(inputs), tokens, tokenizer.decode(tokens, skip_special_tokens=True), tokenizer.eos_token_id),
        "logits": logits,
        "ends": model.generation_config.eos_token_id,
        "version": transformers.__version__,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.save([load(folder) for folder in sys.argv[2:]], sys.argv[1])
