"""DeepGEMM's interface, against its definition written out in PyTorch."""

import pytest

torch = pytest.importorskip("torch")
deep_gemm = pytest.importorskip("foveal.compat.deep_gemm")

HEADS, PAGE = 32, 64


def codes(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


def logits(q, k, scales, weights, starts, ends):
    scores = (torch.einsum("thd,jd->thj", q.double(), k.double()).relu() * weights[..., None]).sum(1) * scales
    key = torch.arange(len(k))
    return scores.masked_fill((key < starts[:, None]) | (key >= ends[:, None]), -torch.inf)


def assert_logits(actual, expected):
    # FP8 tensor cores keep about 14 bits of a sum.
    assert actual.dtype == torch.float32
    limit = (1e-3 if actual.is_cuda else 1e-5) * expected[expected.isfinite()].abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=limit)


@pytest.mark.parametrize("max_seqlen_k", [0, 256, 231, 40, 400])
def test_ranges_of_flat_keys(device, max_seqlen_k):
    torch.manual_seed(0)
    q, k, scales, weights = (
        codes(5, HEADS, 128),
        codes(300, 128),
        torch.rand(300) + 0.5,
        torch.randn(5, HEADS),
    )
    starts, ends = torch.tensor([[0, 0, 70, 70, 299], [1, 70, 70, 300, 300]], dtype=torch.int32)
    expected = logits(q, k, scales, weights, starts, ends)
    if max_seqlen_k:
        padded = torch.nn.functional.pad(expected, (0, max_seqlen_k), value=-torch.inf)
        expected = torch.stack(
            [row[start:][:max_seqlen_k] for row, start in zip(padded, starts, strict=True)]
        )
    q, k, scales, weights, starts, ends = (x.to(device) for x in (q, k, scales, weights, starts, ends))
    actual = deep_gemm.fp8_mqa_logits(q, (k, scales), weights, starts, ends, not max_seqlen_k, max_seqlen_k)
    assert_logits(actual, expected)
    for dtype in (torch.float32, torch.bfloat16):
        newer = deep_gemm.fp8_fp4_mqa_logits(
            (q, None), (k, scales), weights, starts, ends, max_seqlen_k, logits_dtype=dtype
        )
        torch.testing.assert_close(newer, actual.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dim", "context_lens", "width"),
    [(128, [[149, 150], [64, 3]], 150), (128, [150, 1], 1000), (64, [[149, 150], [0, 65]], 256)],
)
def test_paged_keys(device, dim, context_lens, width):
    torch.manual_seed(0)
    q, weights = codes(2, 2, HEADS, dim), torch.randn(4, HEADS)
    k, scales = codes(8, PAGE, dim), torch.rand(8, PAGE) + 0.5
    cache = torch.cat([k.view(torch.uint8).flatten(1), scales.view(torch.uint8)], dim=1).view(
        8, PAGE, 1, dim + 4
    )
    table = torch.randperm(8).int().view(2, 4)
    lengths = torch.tensor(context_lens, dtype=torch.int32)
    ends = lengths if lengths.ndim == 2 else lengths[:, None] + torch.tensor([-1, 0])
    rows = [
        logits(
            q[i],
            k.float()[pages].flatten(0, 1),
            scales[pages].flatten(),
            weights[2 * i :][:2],
            0 * ends[i],
            ends[i],
        )
        for i, pages in enumerate(table)
    ]
    expected = torch.nn.functional.pad(torch.cat(rows), (0, width - 4 * PAGE), value=-torch.inf)

    q, cache, weights, lengths, table = (x.to(device) for x in (q, cache, weights, lengths, table))
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, deep_gemm.get_num_sms())
    assert schedule.shape == (deep_gemm.get_num_sms() + 1, 2)
    arguments = cache, weights, lengths, table, schedule, width
    actual = deep_gemm.fp8_paged_mqa_logits(q, *arguments)
    assert_logits(actual, expected)
    requests = torch.arange(2, dtype=torch.int32, device=device)
    newer = deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *arguments, torch.bfloat16, indices=requests)
    torch.testing.assert_close(newer, actual.bfloat16(), rtol=0, atol=0)


def test_refusals_name_the_argument():
    q, weights, ones = codes(1, 1, HEADS, 128), torch.ones(1, HEADS), torch.ones(1, 1, dtype=torch.int32)
    cache = torch.zeros(2, PAGE, 1, 132, dtype=torch.uint8)
    with pytest.raises(ValueError, match="indices"):
        deep_gemm.fp8_paged_mqa_logits(q, cache, weights, ones, ones, None, 64, indices=ones)
    with pytest.raises(NotImplementedError, match=r"q\[1\]"):
        deep_gemm.fp8_fp4_paged_mqa_logits((q, ones), cache, weights, ones, ones, None, 64)
    with pytest.raises(TypeError, match="logits_dtype"):
        deep_gemm.fp8_fp4_paged_mqa_logits((q, None), cache, weights, ones, ones, None, 64, False)
    with pytest.raises(TypeError, match="max_seqlen_k"):
        deep_gemm.fp8_fp4_mqa_logits((q[0], None), (q[0, 0], weights[0]), weights, ones[0], ones[0], False)
    with pytest.raises(ValueError, match="kv_cache"):
        deep_gemm.fp8_paged_mqa_logits(q, cache[..., :128], weights, ones, ones, None, 64)
    with pytest.raises(ValueError, match="weights"):
        deep_gemm.fp8_paged_mqa_logits(q, cache, weights[None], ones, ones, None, 64)


def test_compiled_rows_that_begin_at_the_first_key():
    starts, ends = torch.tensor([[0, 70], [9, 100]], dtype=torch.int32)
    arguments = (codes(2, HEADS, 128), None), (codes(100, 128), torch.rand(100)), torch.randn(2, HEADS)
    compiled = torch.compile(deep_gemm.fp8_fp4_mqa_logits, backend="aot_eager", fullgraph=True)
    expected = deep_gemm.fp8_fp4_mqa_logits(*arguments, starts, ends, 40)
    assert torch.equal(compiled(*arguments, starts, ends, 40), expected)
