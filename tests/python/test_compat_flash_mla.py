"""FlashMLA's interface: its layouts and conventions, against the reference."""

import numpy as np
import pytest
from support import assert_close, dense_case, ints, sparse_case, to_torch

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


@pytest.mark.parametrize("kv_format", [None, "v32_fp8", "v4_fp8", "v41_fp8", "v41_fp4"])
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


@pytest.mark.parametrize(
    ("kv_format", "extra_format", "naming"),
    [
        ("v32_fp8", None, {"kv_format": "V32"}),
        ("v32_fp8_nope", "v32_fp8_nope", {"kv_format": "V32_NO_ROPE", "use_legacy": True}),
        ("v4_fp8", None, {"kv_format": "V4"}),
        ("v41_fp8_split", "v41_fp4_split", {"kv_format": "V41"}),
        ("v41_fp8_split", "v41_fp8_split", {"kv_format": "v41"}),
        ("v41_fp8_split", "v41_fp4_split", {"use_legacy": True}),
        ("v41_fp4_split", None, {"kv_format": "V41_FP4"}),
        ("v41_fp8", "v41_fp4", {"kv_format": "v41_new"}),
        ("v32_fp8_nope", None, {"kv_format": "v32_fp8_nope"}),
    ],
)
def test_names_of_formats(device, kv_format, extra_format, naming):
    extra = {"extra_count": 70, "extra_kv_format": extra_format} if extra_format else {}
    case = tensors(sparse_case(tokens=(3, 1), kv_format=kv_format, **extra), device)
    if extra:
        extra = {
            "extra_k_cache": case["extra_kv"][:, :, None],
            "extra_indices_in_kvcache": case["extra_indices"],
        }
    out, lse = flash_mla.flash_mla_with_kvcache(
        case["q"], case["kv"][:, :, None], None, None, 512, *flash_mla.get_mla_metadata(),
        indices=case["indices"], **extra, **naming,
    )  # fmt: skip
    assert_close((out, lse.transpose(1, 2)), reference.sparse_attention(**case)[:2])


def latent_case(device, **options):
    return tensors(
        dense_case(queries=2, heads=16, kv_heads=1, dim=576, latent=True, page_size=64, **options), device
    )


@pytest.fixture
def plans(monkeypatch):
    """The options of each plan that is made."""
    made, plan = [], foveal.plan
    monkeypatch.setattr(
        foveal, "plan", lambda *args, **options: made.append(options) or plan(*args, **options)
    )
    return made


def test_dense_decode_plans_once_for_each_shape(device, plans):
    metadata, _ = flash_mla.get_mla_metadata(None, 32, 1)
    for seed, keys in enumerate([(200, 0, 1), (200, 0, 1), (500, 3)]):
        case = latent_case(device, keys=keys, causal=True, scale=0.05, data_seed=seed)
        out, lse = decode(case, metadata, softmax_scale=0.05, causal=True)
        assert lse.is_contiguous()
        assert_close((out, native_lse(lse).transpose(1, 2)), reference.attention(**case))
    assert len(plans) == 2
    assert metadata.have_initialized
    metadata.have_initialized = False
    decode(case, metadata, softmax_scale=0.05, causal=True)
    assert len(plans) == 3


def test_a_schedule_that_sglang_slices_and_copies(device, plans):
    case = latent_case(device, keys=(200, 9))
    rows, num_splits = flash_mla.get_mla_metadata(case["seqlens_k"], 32, 1, is_fp8_kvcache=False)
    buffers = [torch.empty(shape, dtype=torch.int32, device=device) for shape in ((132, 8), (65,))]
    rows, num_splits = buffers[0][: rows.shape[0]].copy_(rows), buffers[1][:3].copy_(num_splits[:3])
    wrapped = flash_mla.FlashMLASchedMeta(tile_scheduler_metadata=rows, num_splits=num_splits)
    for schedule in ((rows, num_splits), (wrapped, None)):
        out, lse = flash_mla.flash_mla_with_kvcache(
            case["q"], case["k"], case["page_table"], case["seqlens_k"], 512, *schedule
        )
        assert_close((out, lse.transpose(1, 2)), reference.attention(**case))
    assert [options["batch_invariant"] for options in plans] == [False]


@pytest.mark.parametrize("by_fields", [False, True])
def test_batch_invariance(device, plans, by_fields):
    def first_request(count):
        metadata, _ = flash_mla.get_mla_metadata(case["seqlens_k"][:count], 32, 1)
        if by_fields:  # As vLLM asks for it.
            metadata.tile_scheduler_metadata = torch.zeros(1, 8, dtype=torch.int32, device=device)
            metadata.num_splits = torch.zeros(count + 1, dtype=torch.int32, device=device)
        some = case | {name: case[name][:count] for name in ("q", "page_table", "seqlens_k")}
        return decode(some, metadata, enable_batch_invariant=not by_fields)[0][0]

    case = latent_case(device, keys=(1500, 9, 900))
    assert torch.equal(first_request(1), first_request(3))
    assert [options["batch_invariant"] for options in plans] == [True, True]


def test_dense_decode_from_e4m3(device):
    case = latent_case(device, keys=(200, 9), causal=True)
    q, cache = (case[name].to(torch.float8_e4m3fn) for name in ("q", "k"))
    schedule = flash_mla.get_mla_metadata_dense_fp8(case["seqlens_k"], 32, 1)
    descales = torch.tensor([[0.5], [3.0]], device=device)
    out, lse = flash_mla.flash_mla_with_kvcache_fp8(
        q, cache, case["page_table"], case["seqlens_k"], 512, *schedule, None, True, *descales
    )
    assert out.dtype == torch.bfloat16
    expected = reference.attention(**case | {"q": q.float() * 0.5, "k": cache.float() * 3})
    assert_close((out, lse.transpose(1, 2)), expected, fp8=device != "cpu")

    lists = torch.arange(9, dtype=torch.int32, device=device) + 64 * case["page_table"][:, :1, None]
    options = {"indices": lists.expand(2, 2, 9), "descale_q": descales[0], "descale_k": descales[1]}
    out, lse = flash_mla.flash_mla_with_kvcache(q, cache, None, None, 512, *schedule, **options)
    expected = reference.sparse_attention(q.float() * 0.5, cache.float() * 3, options["indices"])
    assert_close((out, lse.transpose(1, 2)), expected[:2], fp8=device != "cpu")


def test_sparse_prefill_in_base_2(device):
    case = tensors(sparse_case(page_size=None, scale=0.07), device)
    arguments = case["q"], case["kv"][:, None], case["indices"][:, None], 0.07
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(*arguments, use_legacy=True, return_log2_lse=True)
    assert_close((out, lse * np.log(2), max_logits * np.log(2)), reference.sparse_attention(**case))
    assert flash_mla.flash_mla_sparse_fwd(*arguments, return_log2_lse=False)[1:] == (None, None)


@pytest.mark.gpu
@pytest.mark.parametrize("is_sparse", [False, True])
def test_no_call_relies_on_a_plan_that_only_another_graph_writes(plans, is_sparse):
    case = latent_case("cuda", keys=(300, 200))
    lists = torch.arange(64, dtype=torch.int32, device="cuda") + 64 * case["page_table"][:, :1, None]
    options = {"indices": lists.expand(2, 2, 64)} if is_sparse else {}
    expected = reference.attention(**case | ({"seqlens_k": ints([64, 64])} if is_sparse else {}))
    decode(case, flash_mla.get_mla_metadata()[0], **options)
    metadata, graphs = flash_mla.get_mla_metadata()[0], [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph in graphs:
        with torch.cuda.graph(graph):
            results = [decode(case, metadata, **options) for _ in range(2)]
    assert len(plans) == 3
    results.append(decode(case, metadata, **options))
    assert len(plans) == 4
    graphs[1].replay()
    for out, lse in results:
        assert_close((out, lse.transpose(1, 2)), expected)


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
    with pytest.raises(ValueError, match="kv_format"):
        decode(case, metadata, kv_format="v41_fp4")
    with pytest.raises(ValueError, match="kv_format"):
        decode(case, metadata, kv_format="V5")
    with pytest.raises(NotImplementedError, match="descale_k"):
        decode(case, metadata, descale_k=torch.ones(1))
    with pytest.raises(TypeError, match="heads_per_group"):
        decode(case, metadata, heads_per_group=8)
    with pytest.raises(TypeError, match="top_k"):
        flash_mla.get_mla_metadata(top_k=8)
    with pytest.raises(ValueError, match="600 bytes"):
        decode(case | {"k": torch.zeros(9, 64, 1, 600, dtype=torch.uint8)}, metadata)
    with pytest.raises(ValueError, match=r"kv has shape \[8, 2, 576\]"):
        flash_mla.flash_mla_sparse_fwd(case["q"][0], torch.zeros(8, 2, 576), indices[0, :, None], 1.0)


@pytest.mark.parametrize("with_lengths", [False, True])
def test_compiled_decode(with_lengths):
    case = latent_case("cpu", keys=(200, 9))
    schedule = flash_mla.get_mla_metadata(case["seqlens_k"] if with_lengths else None, 32, 1)
    torch.compiler.reset()
    compiled = torch.compile(flash_mla.flash_mla_with_kvcache, backend="aot_eager", fullgraph=True)
    out, lse = compiled(case["q"], case["k"], case["page_table"], case["seqlens_k"], 512, *schedule)
    assert_close((out, lse.transpose(1, 2)), reference.attention(**case))
