"""Sparse attention on a real model's activations, checked against the reference on each device.

Real scores are far more peaked than random ones. This records the queries, keys and values of three layers,
packs each token's values and keys into one 576-wide row, and lets each token attend to its top keys.

    python examples/real_activations.py --save recording.npz
    python examples/real_activations.py --replay recording.npz    # needs no model
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
import torch

import foveal
from foveal import reference

ROW = 576
LONG_CALL = 1 << 21  # Entries of all lists.
# Neighbouring tokens can share a list, their heads side by side. That reaches the kernels for many heads.
TOKENS_PER_LIST = (1, 3, 8)


def record(name, text, tokens):
    """Queries `[layers, tokens, H, D]`, and keys and values `[layers, tokens, Hkv, D]`."""
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    layers = []

    def attend_and_record(module, q, k, v, *args, **kwargs):
        layers.append([x[0].transpose(0, 1) for x in (q, k, v)])
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    transformers.AttentionInterface.register("record", attend_and_record)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="record")
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        model(ids[:, :tokens], use_cache=False)
    kept = zip(layers[0], layers[len(layers) // 2], layers[-1], strict=True)
    return {key: torch.stack(tensors).half().numpy() for key, tensors in zip("qkv", kept, strict=True)}


def as_latent(q, k, v):
    """Rows of (values, zeros, keys), and queries that are zero outside the columns of their own KV head."""
    tokens, kv_heads, dim = k.shape
    group = q.shape[1] // kv_heads
    kv_heads = min(kv_heads, ROW // (2 * dim))
    width = kv_heads * dim
    rows = torch.zeros(tokens, ROW)
    rows[:, :width], rows[:, -width:] = v[:, :kv_heads].flatten(1), k[:, :kv_heads].flatten(1)
    queries = torch.zeros(tokens, kv_heads * group, ROW)
    for head in range(kv_heads * group):
        first = ROW - width + head // group * dim
        queries[:, head, first : first + dim] = q[:, head]
    return queries, rows


def choose_keys(queries, rows, scale, count):
    """Each token's keys with the most attention over all heads, and the mean share of it that they hold."""
    lengths = torch.arange(1, len(rows) + 1)
    is_future = torch.arange(len(rows)) >= lengths[:, None, None]
    attention = (scale * queries @ rows.T).masked_fill(is_future, -torch.inf).softmax(-1).mean(1)
    indices = foveal.top_k(attention, count, lengths=lengths)
    held = attention.gather(1, indices.clamp(min=0).long()) * (indices >= 0)
    return indices, held.sum(1).mean().item()


def union_size(indices, neighbours):
    """The mean union of so many neighbouring tokens' lists, in lists."""
    groups = indices[: len(indices) // neighbours * neighbours].reshape(-1, neighbours * indices.shape[1])
    joined = sum(group[group >= 0].unique().numel() for group in groups)
    return joined * neighbours / (groups >= 0).sum().item()


def check_shared_rows(queries, rows, indices, scale):
    """Copies of the prompt make a call that is long enough for neighbours to share their rows."""
    copies = -(-LONG_CALL // indices.numel())
    arguments = queries.bfloat16(), rows.bfloat16(), indices
    q, kv, lists = (tensor.cuda() for tensor in arguments)
    results = foveal.sparse_attention(q.repeat(copies, 1, 1), kv, lists.repeat(copies, 1), scale=scale)
    expected = reference.sparse_attention(*arguments, scale=scale)
    accuracy = reference.accuracy(tuple(result[: len(q)] for result in results), expected)
    print(f"  {copies} prompts at once: {accuracy} {'ok' if accuracy.ok else 'FAILED'}")
    return accuracy.ok


def check_layer(q, k, v, count, devices):
    scale = q.shape[-1] ** -0.5
    queries, rows = as_latent(q, k, v)
    indices, share = choose_keys(queries, rows, scale, count)
    print(f"the top {count} of {len(rows)} keys hold {share:.1%} of the attention")
    for neighbours in (4, 8):
        print(f"  the union of {neighbours} neighbours' lists is {union_size(indices, neighbours):.2f} lists")

    passed = "cuda" not in devices or check_shared_rows(queries, rows, indices, scale)
    for sharing, dtype in itertools.product(TOKENS_PER_LIST, (torch.bfloat16, torch.float16)):
        lists = len(rows) // sharing
        shared = queries[: lists * sharing].reshape(lists, -1, ROW)
        arguments = shared.to(dtype), rows.to(dtype), indices[::sharing][:lists]
        expected = reference.sparse_attention(*arguments, scale=scale)
        for device in devices:
            moved = [tensor.to(device) for tensor in arguments]
            accuracy = reference.accuracy(foveal.sparse_attention(*moved, scale=scale), expected)
            kernel = foveal.kernel_name(foveal.sparse_attention, *moved, scale=scale)
            verdict = "ok" if accuracy.ok else "FAILED"
            print(f"  {shared.shape[1]:3} heads, {dtype}, {kernel}: {accuracy} {verdict}")
            passed &= accuracy.ok
    return passed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--text", type=Path, default=Path(__file__).parents[1] / "LICENSE", help="file to read"
    )
    parser.add_argument("--tokens", type=int, default=384)
    parser.add_argument("--top", type=int, default=160, help="keys that each token attends to")
    parser.add_argument("--save", type=Path, help="write the recording to this .npz file")
    parser.add_argument("--replay", type=Path, help="read a recording, and run no model")
    options = parser.parse_args()

    if options.replay:
        recording = dict(np.load(options.replay))
    else:
        recording = record(options.model, " ".join(options.text.read_text().split()), options.tokens)
    if options.save:
        np.savez(options.save, **recording)

    has_gpu = torch.cuda.is_available() and any("cuda" in str(device) for device in foveal.devices())
    devices = ["cpu", "cuda"] if has_gpu else ["cpu"]
    layers = zip(*(torch.from_numpy(recording[key]).float() for key in "qkv"), strict=True)
    passed = True
    for name, layer in zip(("First", "Middle", "Last"), layers, strict=True):
        print(f"{name} layer: ", end="")
        passed &= check_layer(*layer, options.top, devices)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
