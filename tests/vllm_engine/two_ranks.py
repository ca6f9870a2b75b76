"""One of two ranks that serve tiny models with context parallelism. It saves each model's error.

Only the model runner for GPUs shards a cache. Triton's interpreter runs its kernels here.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

import tiny_models
import torch
from cpu_engine import running
from triton.runtime import interpreter
from vllm import _cpu_ops, _custom_ops
from vllm.v1.attention.ops import dcp

MODELS = {"llama": {"num_key_value_heads": 1}, "deepseek_v3": {}, "deepseek_v32": {"index_topk": 24}}
OPTIONS = {
    "tensor_parallel_size": 2,
    "decode_context_parallel_size": 2,
    "distributed_executor_backend": "external_launcher",
    "max_num_batched_tokens": 32,
    "seed": 0,
}


def let_triton_count_with_numpy_2_4():
    """Its interpreter takes `int` of an array of one element."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch


def weigh_share(out, lses, rank, *_, **__):
    """Stands in for a kernel that the interpreter can't launch."""
    total = lses.logsumexp(0)
    return out * torch.exp(lses[rank] - total).nan_to_num()[..., None], total


def gather_rows(batch_size, seq_starts, **tensors):
    """Stands in for a CUDA kernel."""
    _cpu_ops.gather_mla_context_cache_cpu(starts=seq_starts, **tensors)


def main(folder):
    let_triton_count_with_numpy_2_4()
    dcp.correct_attn_out, _custom_ops.cp_gather_cache = weigh_share, gather_rows
    models = {kind: tiny_models.save(kind, folder / kind, **changes) for kind, changes in MODELS.items()}
    errors = {}
    with contextlib.ExitStack() as engines:  # They share the process groups, which go with the first to stop.
        for kind, model in models.items():
            engine = engines.enter_context(running(folder / kind, **OPTIONS))
            errors[kind] = tiny_models.error(engine, model, tiny_models.prompts(1, 20, 60), count=3)
    (folder / "errors.json").write_text(json.dumps(errors))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
