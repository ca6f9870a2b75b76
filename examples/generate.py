"""Greedy generation for a padded batch with "foveal" and with "sdpa": the text, and tokens per second."""

import argparse
import sys
import time

import torch
import transformers

import foveal.integrations.transformers  # noqa: F401

PROMPTS = [
    "What is attention?",
    "Explain in a few sentences why the sky is blue during the day and red at sunset.",
    "Write a short poem about the sea.",
]


def generate(model, batch, tokens):
    """The new tokens, and how many came each second."""
    start = time.perf_counter()
    ids = model.generate(**batch, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
    new = ids[:, -tokens:].cpu()
    return new, new.numel() / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()

    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = options.prompts
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(options.device)

    tokens = {}
    for implementation in ("sdpa", "foveal"):
        model.set_attn_implementation(implementation)
        generate(model, batch, 2)  # Warms up.
        tokens[implementation], speed = generate(model, batch, options.tokens)
        print(f"{implementation}: {speed:.1f} tokens/s")

    for prompt, answer in zip(options.prompts, tokenizer.batch_decode(tokens["foveal"]), strict=True):
        print(f"\n> {prompt}\n{answer}")
    same = torch.equal(tokens["foveal"], tokens["sdpa"])
    print(f"\nThe two texts {'are the same' if same else 'differ'} in {dtype}.")
    return 0 if same or dtype != torch.float32 else 1  # In 16 bits, rounding can change a close choice.


if __name__ == "__main__":
    sys.exit(main())
