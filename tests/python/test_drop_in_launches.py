"""On Hopper, a call through `foveal.compat` launches only Foveal's kernels, and none that converts."""

import re

import pytest

torch = pytest.importorskip("torch")
deep_gemm = pytest.importorskip("foveal.compat.deep_gemm")
flash_attn = pytest.importorskip("foveal.compat.flash_attn")
flash_mla = pytest.importorskip("foveal.compat.flash_mla")

E4M3 = torch.float8_e4m3fn
OWN_KERNELS = re.compile(r"foveal::.*(sm90::|merge|plan|append|hide_unseen_keys)")


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def table():
    return ints(*range(8)).view(2, 4)


def paged(q, k, v, **options):
    batch = {"cu_seqlens_q": ints(0, 2, 4), "seqused_k": ints(200, 77), "block_table": table()}
    return lambda: flash_attn.flash_attn_varlen_func(
        q, k, v, **batch, causal=True, fa_version=3, return_softmax_lse=True, **options
    )


def gqa(**options):
    return paged(normal(4, 8, 128), *normal(2, 8, 64, 2, 128), **options)


def latent(heads, **options):
    cache = normal(8, 64, 1, 576)
    halves = {"q": normal(4, heads, 64), "q_v": normal(heads, 4, 512).transpose(0, 1)}
    return paged(k=cache[..., 512:], v=cache[..., :512], **halves, **options)


def without_rope(heads):
    values = normal(8, 64, 1, 512)
    return paged(normal(4, heads, 64), values[..., :64], values, q_v=normal(heads, 4, 512).transpose(0, 1))


def offsets_with_table():
    tensors, table_of_pages = (normal(4, 8, 128), *normal(2, 8, 64, 2, 128)), table()
    offsets = ints(0, 2, 4), ints(0, 200, 277)
    return lambda: flash_attn.flash_attn_varlen_func(*tensors, *offsets, block_table=table_of_pages)


def with_cache(*rows, **options):
    q, caches = normal(2, 1, 8, 128), normal(2, 8, 96, 2, 128)
    return lambda: flash_attn.flash_attn_with_kvcache(q, *caches, *rows, **options)


def appending(*rotary, **options):
    return with_cache(*normal(2, 2, 1, 2, 128), *rotary, **options)


def combining():
    parts, lses = normal(3, 2, 5, 8, 128).float(), normal(3, 2, 8, 5).float().mT
    return lambda: flash_attn.flash_attn_combine(parts, lses)


def fp8_mla(query_type=E4M3):
    tensors = normal(2, 1, 128, 576).to(query_type), normal(8, 64, 1, 576).to(E4M3), table(), ints(200, 77)
    metadata = flash_mla.get_mla_metadata_dense_fp8(tensors[-1], 128, 1)
    one = torch.ones(1, device="cuda")
    return lambda: flash_mla.flash_mla_with_kvcache_fp8(
        *tensors, 512, *metadata, descale_q=one, descale_k=one
    )


def prompt_logits(dtype):
    q, keys = (normal(2, 64, 128).to(E4M3), None), (normal(300, 128).to(E4M3), normal(300).float())
    rest = normal(2, 64).float(), ints(0, 100), ints(100, 300)
    return lambda: deep_gemm.fp8_fp4_mqa_logits(q, keys, *rest, 200, dtype)


def draft_logits(dtype):
    q, cache = (normal(2, 2, 64, 128).to(E4M3), None), ints(0).new_zeros((8, 64, 1, 132), dtype=torch.uint8)
    rest = normal(4, 64).float(), ints(199, 200, 76, 77).view(2, 2), table()
    return lambda: deep_gemm.fp8_fp4_paged_mqa_logits(q, cache, *rest, None, 300, dtype)


CALLS = {
    "sinks": lambda: gqa(s_aux=normal(8)),
    "chunks": lambda: gqa(attention_chunk=64),
    "causal-by-request": lambda: gqa(dynamic_causal=ints(1, 0)),
    "fp8-decode": lambda: paged(normal(4, 8, 128).to(E4M3), *normal(2, 8, 64, 2, 128).to(E4M3)),
    "left-padding": lambda: with_cache(cache_seqlens=ints(96, 50), cache_leftpad=ints(0, 7)),
    "one-length": lambda: with_cache(cache_seqlens=50),
    "full-pages": lambda: with_cache(block_table=table()),
    "offsets-with-table": offsets_with_table,
    "cache-rows": lambda: with_cache(cache_seqlens=ints(96, 50), cache_batch_idx=ints(5, -1)),
    "table-rows": lambda: with_cache(cache_seqlens=200, cache_batch_idx=ints(1, 0), page_table=table()),
    "append": lambda: appending(cache_seqlens=50),
    "append-turned": lambda: appending(*normal(2, 400, 32), cache_seqlens=ints(200, 77), page_table=table()),
    "no-rope-h16": lambda: without_rope(16),
    "no-rope-h128": lambda: without_rope(128),
    "qv-h16": lambda: latent(16),
    "qv-h128": lambda: latent(128),
    "qv-shard": lambda: latent(128, cp_world_size=2, cp_rank=1, cp_tot_seqused_k=ints(400, 154)),
    "combine": combining,
    "fp8-mla": fp8_mla,
    "fp8-mla-bf16-queries": lambda: fp8_mla(torch.bfloat16),
    "prompt-logits": lambda: prompt_logits(torch.float32),
    "prompt-logits-bf16": lambda: prompt_logits(torch.bfloat16),
    "draft-logits-bf16": lambda: draft_logits(torch.bfloat16),
}


@pytest.mark.parametrize("name", CALLS)
def test_nothing_is_converted_in_a_kernel_of_its_own(hopper, name):
    call = CALLS[name]()
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert kernels
    assert [kernel for kernel in kernels if not OWN_KERNELS.search(kernel)] == []
