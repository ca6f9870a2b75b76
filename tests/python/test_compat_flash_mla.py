"""FlashMLA's interface: its layouts and conventions, against the reference."""

import numpy as np
import pytest
from support import LATENT_FORMATS, assert_close, dense_case, ints, sparse_case, to_torch

import foveal
from foveal import reference

torch = pytest.importorskip("torch")
flash_mla = pytest.importorskip("foveal.compat.flash_mla")


def tensors(case, device):
    return {name: to_torch(x, device) if isinstance(x, np.ndarray) else x for name, x in case.items()}


def native_lse(lse):
    assert not lse.isneginf().any()
    return lse.masked_fill(lse.isposinf(), -torch.inf)


def decode(case, metadata, **options):
    return flash_mla.flash_mla_with_kvcache(
        case["q"], case["k"], case["page_table"], case["seqlens_k"], 512, metadata, None, **options
    )


@pytest.mark.parametrize("dim", [576, 512])
def test_sparse_prefill(device, dim):
    lengths = ints([150, 0, 7])
    case = tensors(sparse_case(dim=dim, page_size=None, lengths=lengths, with_sink=True, scale=0.07), device)
    given = torch.empty(3, 16, 512, dtype=torch.bfloat16, device=device)
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(
        case["q"],
        case["kv"][:, None],
        case["indices"][:, None],
        0.07,
        512,
        case["sink"],
        case["lengths"],
        given,
    )
    assert out is given
    assert lse[1].isposinf().all()
    assert_close((out, native_lse(lse), max_logits), reference.sparse_attention(**case))


@pytest.mark.parametrize("kv_format", [None, *LATENT_FORMATS])
def test_sparse_decode_finds_the_format_from_the_row(device, kv_format):
    case = tensors(sparse_case(tokens=(3, 2), kv_format=kv_format), device)
    metadata, num_splits = flash_mla.get_mla_metadata()
    cache = case["kv"][:, :, None]
    expected = reference.sparse_attention(**case)[:2]
    for dtype in [torch.uint8, torch.int8, torch.float8_e4m3fn] if kv_format else [cache.dtype]:
        out, lse = flash_mla.flash_mla_with_kvcache(
            case["q"], cache.view(dtype), None, None, 512, metadata, num_splits,
            is_fp8_kvcache=kv_format is not None, indices=case["indices"],
        )  # fmt: skip
        assert_close((out, lse.transpose(1, 2)), expected)


def test_sparse_decode_with_a_second_cache_and_one_length_a_request(device):
    case = sparse_case(
        tokens=(3, 2),
        kv_format="v4_fp8",
        lengths=ints([[150, 150], [0, 0], [9, 9]]),
        extra_count=70,
        extra_lengths=ints([[3, 3], [0, 0], [70, 70]]),
        extra_kv_format="v41_fp4",
        with_sink=True,
    )
    case = tensors(case, device)
    out, lse = flash_mla.flash_mla_with_kvcache(
        q=case["q"],
        k_cache=case["kv"][:, :, None],
        block_table=None,
        cache_seqlens=None,
        head_dim_v=512,
        tile_scheduler_metadata=flash_mla.get_mla_metadata()[0],
        is_fp8_kvcache=True,
        indices=case["indices"],
        attn_sink=case["sink"],
        extra_k_cache=case["extra_kv"][:, :, None],
        extra_indices_in_kvcache=case["extra_indices"],
        topk_length=case["lengths"][:, 0],
        extra_topk_length=case["extra_lengths"][:, 0],
    )
    assert_close((out, native_lse(lse).transpose(1, 2)), reference.sparse_attention(**case)[:2])


def latent_case(device, **options):
    return tensors(
        dense_case(queries=2, heads=16, kv_heads=1, dim=576, latent=True, page_size=64, **options), device
    )


def test_dense_decode_plans_once_for_each_shape(device, monkeypatch):
    plans, make_plan = [], foveal.plan
    monkeypatch.setattr(foveal, "plan", lambda *args, **kwargs: plans.append(1) or make_plan(*args, **kwargs))
    metadata, _ = flash_mla.get_mla_metadata(None, 32, 1)
    for seed, keys in enumerate([(200, 0, 1), (200, 0, 1), (500, 3)]):
        case = latent_case(device, keys=keys, causal=True, scale=0.05, data_seed=seed)
        out, lse = decode(case, metadata, softmax_scale=0.05, causal=True)
        assert lse.is_contiguous()
        assert_close((out, native_lse(lse).transpose(1, 2)), reference.attention(**case))
    assert len(plans) == 2


@pytest.mark.gpu
def test_decode_replays_in_a_graph():
    case = latent_case("cuda", keys=(300, 200))
    lengths = case["seqlens_k"].clone()
    case["seqlens_k"].fill_(5)
    decode(case, flash_mla.get_mla_metadata()[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = decode(case, flash_mla.get_mla_metadata()[0])
    case["seqlens_k"].copy_(lengths)
    graph.replay()
    assert_close((out, lse.transpose(1, 2)), reference.attention(**case))


def test_refusals_name_the_argument():
    case = latent_case("cpu")
    metadata, _ = flash_mla.get_mla_metadata()
    indices = torch.zeros(3, 2, 4, dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="causal"):
        decode(case, metadata, indices=indices, causal=True)
    with pytest.raises(NotImplementedError, match="topk_length"):
        decode(case, metadata, topk_length=case["seqlens_k"])
    with pytest.raises(ValueError, match="topk_length"):
        decode(case, metadata, indices=indices, topk_length=indices[..., 0])
    with pytest.raises(TypeError, match="tile_scheduler_metadata"):
        decode(case, indices)
    with pytest.raises(TypeError, match="is_fp8_kvcache"):
        decode(case, metadata, is_fp8_kvcache=True)
    with pytest.raises(ValueError, match="600 bytes"):
        decode(case | {"k": torch.zeros(9, 64, 1, 600, dtype=torch.uint8)}, metadata)
    with pytest.raises(ValueError, match=r"kv has shape \[8, 2, 576\]"):
        flash_mla.flash_mla_sparse_fwd(case["q"][0], torch.zeros(8, 2, 576), indices[0, :, None], 1.0)
