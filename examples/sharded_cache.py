"""Dense and sparse attention over a context that is split among the ranks, compared with one device's result.

    torchrun --nproc-per-node 2 examples/sharded_cache.py

It uses NCCL if each rank has a GPU, and otherwise Gloo on the CPU.
"""

import os
import sys

import torch
import torch.distributed as dist

import foveal
import foveal.distributed

KEYS, QUERIES, HEADS, TOP = 8192, 4, 16, 512


def agrees(name, sharded, whole):
    """Each rank's part is rounded to bf16 before the merge, so the two differ by a few roundings."""
    difference = ((sharded - whole).float().norm() / whole.float().norm()).item()
    if dist.get_rank() == 0:
        print(f"{name} on {dist.get_world_size()} ranks differs from one device's by {difference:.1e}")
    return difference < 5e-3


def main():
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)

    def normal(*shape):
        return torch.randn(shape).to(device, torch.bfloat16)

    def shard(cache):
        return cache.tensor_split(dist.get_world_size(), dim=1)[dist.get_rank()]

    # Every rank draws the whole context, to compare. A server would hold only its shard.
    torch.manual_seed(0)
    q, k, v = normal(1, QUERIES, HEADS, 128), normal(1, KEYS, 4, 128), normal(1, KEYS, 4, 128)
    sharded, _ = foveal.distributed.attention(q, shard(k), shard(v), causal=True)
    whole, _ = foveal.attention(q, k, v, causal=True)
    passed = agrees("Dense attention", sharded, whole)

    q, latents = normal(1, QUERIES, HEADS, 576), normal(1, KEYS, 576)
    index_q, index_k, weights = normal(1, QUERIES, 64, 128), normal(1, KEYS, 128), normal(1, QUERIES, 64)
    slots = foveal.distributed.select_tokens(index_q, shard(index_k), weights, TOP)
    sharded, _, _ = foveal.distributed.sparse_attention(q, shard(latents), slots)
    whole, _, _ = foveal.sparse_attention(q, latents, foveal.select_tokens(index_q, index_k, weights, TOP))
    passed &= agrees("Sparse attention", sharded, whole)

    dist.destroy_process_group()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
