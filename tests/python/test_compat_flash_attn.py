"""FlashAttention's interface, against the reference run on one plainly laid out request at a time."""

import numpy as np
import pytest
from support import assert_close

from foveal import reference

torch = pytest.importorskip("torch")
flash_attn = pytest.importorskip("foveal.compat.flash_attn")

HEADS, KV_HEADS, DIM = 4, 2, 64


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def normal(device, *shape):
    return torch.randn(shape).to(device, torch.bfloat16)


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_attends(result, requests, **options):
    """`requests` holds each one's `(q, k, v)`, without a batch axis."""
    parts = [reference.attention(q[None], k[None], v[None], **options) for q, k, v in requests]
    expected_out, expected_lse = (np.concatenate([part[i][0] for part in parts]) for i in range(2))
    if "sink" in options:
        expected_lse = np.logaddexp(expected_lse, reference.to_numpy(options["sink"]))
    out, lse = result
    assert lse.is_contiguous()
    assert not lse.isneginf().any()
    lse = lse.masked_fill(lse.isposinf(), -torch.inf).transpose(-2, -1)
    assert_close((out.flatten(0, -3), lse.flatten(0, -2)), (expected_out, expected_lse))


def tables(angles):
    """In bf16, so that the products are exact, whether or not a device fuses them with the sums."""
    return angles.cos().bfloat16(), angles.sin().bfloat16()


def rotated(rows, angles, positions, interleaved):
    """As complex numbers."""
    pairs = angles.shape[1]
    start = rows[..., : 2 * pairs].float()
    start = start.unflatten(-1, (pairs, 2)) if interleaved else start.unflatten(-1, (2, pairs)).mT
    turns = torch.complex(*(table.float() for table in tables(angles)))[list(positions)][:, None]
    start = torch.view_as_real(torch.view_as_complex(start.contiguous()) * turns)
    return torch.cat(
        [(start if interleaved else start.mT).flatten(-2).to(rows.dtype), rows[..., 2 * pairs :]], -1
    )


def test_padded_batch_with_every_option_by_position(device):
    q, k, v = normal(device, 2, 40, HEADS, DIM), *normal(device, 2, 2, 33, KV_HEADS, DIM)
    slopes = torch.rand(HEADS, device=device)
    out, lse, _ = flash_attn.flash_attn_func(q, k, v, 0.0, 0.2, True, (9, 0), 20.0, slopes, False, True)
    assert lse[:, :, :7].isposinf().all()
    options = {"scale": 0.2, "causal": True, "window": (9, 0), "softcap": 20.0, "alibi_slopes": slopes}
    assert_attends((out, lse), zip(q, k, v, strict=True), **options)
    assert flash_attn.flash_attn_func(q, k, v).shape == q.shape


def test_dropout_follows_the_torch_seed(device):
    q, k, v = normal(device, 3, 1, 32, HEADS, DIM)

    def dropped(seed):
        torch.manual_seed(seed)
        return flash_attn.flash_attn_func(q, k, v, 0.5)

    assert torch.equal(dropped(1), dropped(1))
    assert not torch.equal(dropped(1), dropped(2))


def test_ragged_batch(device):
    q, k, v = normal(device, 30, HEADS, DIM), *normal(device, 2, 100, KV_HEADS, DIM)
    cu_q, cu_k = ints(device, [0, 1, 1, 30]), ints(device, [0, 60, 65, 100])
    result = flash_attn.flash_attn_varlen_func(
        q, k, v, cu_q, cu_k, 29, 60, causal=True, return_softmax_lse=True
    )
    assert_attends(result, [(q[:1], k[:60], v[:60]), (q[1:], k[65:], v[65:])], causal=True)


@pytest.mark.parametrize("e4m3", [False, True])
def test_as_vllm_calls_it(device, e4m3):
    dtype = torch.float8_e4m3fn if e4m3 else torch.bfloat16
    q, k, v = normal(device, 21, HEADS, DIM).to(dtype), *normal(device, 2, 6, 16, KV_HEADS, DIM).to(dtype)
    table, sinks = ints(device, [[5, 0, 2], [1, 4, 3]]), normal(device, HEADS)
    q_descale, k_descale, v_descale = (
        torch.tensor(x, device=device).expand(2, KV_HEADS) for x in (0.5, 3.0, 0.25)
    )
    given = torch.empty(q.shape, dtype=torch.bfloat16, device=device)
    result = flash_attn.flash_attn_varlen_func(
        q=q,
        k=k,
        v=v,
        out=given,
        cu_seqlens_q=ints(device, [0, 1, 21]),
        max_seqlen_q=20,
        seqused_k=ints(device, [48, 25]),
        max_seqlen_k=48,
        softmax_scale=0.1,
        causal=True,
        alibi_slopes=None,
        window_size=[-1, -1],
        block_table=table,
        softcap=0,
        scheduler_metadata=None,
        fa_version=3,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        num_splits=32,
        s_aux=sinks,
        cp_world_size=1,
        return_softmax_lse=True,
    )
    assert result[0] is given
    q, k, v = (
        q.float(),
        k.float()[table].flatten(1, 2),
        v.float()[table].flatten(1, 2) * (0.25 if e4m3 else 1),
    )
    requests = [(q[:1], k[0], v[0]), (q[1:], k[1, :25], v[1, :25])]
    assert_attends(result, requests, scale=0.15 if e4m3 else 0.1, causal=True, sink=sinks.float())


def test_table_with_offsets_of_keys(device):
    q, k, v = normal(device, 3, HEADS, DIM), *normal(device, 2, 2, 256, KV_HEADS, DIM)
    offsets = ints(device, [0, 1, 3]), ints(device, [0, 9, 209])
    result = flash_attn.flash_attn_varlen_func(
        q, k, v, *offsets, 2, 200, block_table=ints(device, [[1], [0]]), return_attn_probs=True
    )
    assert_attends(result[:2], [(q[:1], k[1, :9], v[1, :9]), (q[1:], k[0, :200], v[0, :200])])


def test_latent_cache_as_sglang_calls_it(device):
    q, qv, cache = normal(device, 3, 16, 64), normal(device, 3, 16, 512), normal(device, 200, 1, 1, 576)
    table = torch.randperm(200).int().view(2, 100).to(device)
    arguments = {
        "q": q,
        "k_cache": cache[..., 512:],
        "v_cache": cache[..., :512],
        "qv": qv,
        "page_table": table,
        "cache_seqlens": ints(device, [100, 31]),
        "cu_seqlens_q": ints(device, [0, 2, 3]),
        "cu_seqlens_k_new": ints(device, [0, 100, 131]),
        "max_seqlen_q": 2,
        "causal": True,
        "k_descale": None,
        "return_softmax_lse": True,
    }
    whole, rows = torch.cat([qv, q], -1), cache[table, 0]
    requests = [(whole[:2], rows[0], rows[0, ..., :512]), (whole[2:], rows[1, :31], rows[1, :31, :, :512])]
    assert_attends(flash_attn.flash_attn_with_kvcache(**arguments), requests, causal=True)


def test_qv_appends_to_separate_caches_and_warns_of_the_copy(device):
    (q, qv), caches = normal(device, 2, 1, 2, HEADS, DIM), normal(device, 2, 1, 50, KV_HEADS, DIM)
    new = normal(device, 2, 1, 2, KV_HEADS, DIM)
    with pytest.warns(UserWarning, match="qv.*copies"):
        result = flash_attn.flash_attn_with_kvcache(
            q, *caches, *new, qv=qv, cache_seqlens=7, return_softmax_lse=True
        )
    assert torch.equal(caches[:, :, 7:9], new)
    k, v = caches[:, 0, :9]
    assert_attends(result, [(torch.cat([q, qv], -1)[0], torch.cat([k, v], -1), v)])


def test_qv_with_separate_keys_and_values(device):
    (q, qv), (k, v) = normal(device, 2, 1, 5, HEADS, DIM), normal(device, 2, 1, 50, KV_HEADS, DIM)
    result = flash_attn.flash_attn_func(q, k, v, qv=qv, return_softmax_lse=True)
    assert_attends(result, [(torch.cat([q, qv], -1)[0], torch.cat([k, v], -1)[0], v[0])])


@pytest.mark.parametrize("layout", ["token_major", "head_major", "sequence_major"])
@pytest.mark.parametrize("rows", [None, [2, 0]])
@pytest.mark.parametrize("padding", [None, [0, 13]])
def test_append_to_an_unpaged_cache(device, layout, rows, padding):
    order = {"token_major": (0, 1, 2, 3), "head_major": (0, 2, 1, 3), "sequence_major": (1, 0, 2, 3)}[layout]
    caches = [
        normal(device, 3, 70, KV_HEADS, DIM).permute(order).contiguous().permute(order) for _ in range(2)
    ]
    q, new = normal(device, 2, 3, HEADS, DIM), normal(device, 2, 2, 3, KV_HEADS, DIM)
    lengths, expected, requests = [67, 20], [cache.clone() for cache in caches], []
    for i, (row, start, end) in enumerate(zip(rows or [0, 1], padding or [0, 0], lengths, strict=True)):
        for cache, appended in zip(expected, new, strict=True):
            cache[row, end : end + 3] = appended[i]
        requests.append((q[i], *(cache[row, start : end + 3] for cache in expected)))

    cache_seqlens = ints(device, lengths)
    result = flash_attn.flash_attn_with_kvcache(
        q, *caches, *new, None, None, cache_seqlens,
        rows and ints(device, rows), padding and ints(device, padding),
        causal=True, num_splits=2, return_softmax_lse=True,
    )  # fmt: skip
    assert cache_seqlens.tolist() == lengths
    assert all(map(torch.equal, caches, expected))
    assert_attends(result, requests, causal=True)


@pytest.mark.parametrize("choice", [{"cache_batch_idx": [2]}, {"block_table": [[2]]}])
def test_without_lengths_a_cache_is_full(device, choice):
    q, k, v = normal(device, 1, 2, HEADS, DIM), *normal(device, 2, 3, 20, KV_HEADS, DIM)
    choice = {name: ints(device, values) for name, values in choice.items()}
    result = flash_attn.flash_attn_with_kvcache(q, k, v, **choice, return_softmax_lse=True)
    assert_attends(result, [(q[0], k[2], v[2])])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window_size": (8, 1)}])
def test_ragged_append_to_pages_with_rotary_embedding(device, interleaved, mask):
    k_cache, v_cache = normal(device, 2, 6, 8, KV_HEADS, DIM)
    q, (k, v) = normal(device, 7, HEADS, DIM), normal(device, 2, 7, KV_HEADS, DIM)
    table, offsets, angles = (
        ints(device, [[5, 0, 2], [1, 4, 3]]),
        ints(device, [0, 5, 7]),
        torch.rand(24, 16) * 6,
    )
    angles, requests = angles.to(device), []
    for pages, tokens, length in zip(table, (slice(0, 5), slice(5, 7)), (14, 0), strict=True):
        positions = range(length, length + tokens.stop - tokens.start)
        keys = torch.cat(
            [k_cache[pages].flatten(0, 1)[:length], rotated(k[tokens], angles, positions, interleaved)]
        )
        values = torch.cat([v_cache[pages].flatten(0, 1)[:length], v[tokens]])
        requests.append(
            (rotated(q[tokens], angles, positions if mask else [length], interleaved), keys, values)
        )

    result = flash_attn.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, *tables(angles), ints(device, [14, 0]), block_table=table,
        rotary_interleaved=interleaved, cu_seqlens_q=offsets, cu_seqlens_k_new=offsets,
        return_softmax_lse=True, **mask,
    )  # fmt: skip
    assert_attends(result, requests, causal="causal" in mask, window=mask.get("window_size"))


@pytest.mark.gpu
def test_append_replays_in_a_graph():
    k_cache, v_cache = normal("cuda", 2, 2, 64, KV_HEADS, DIM)
    q, (k, v) = normal("cuda", 1, 1, HEADS, DIM), normal("cuda", 2, 1, 1, KV_HEADS, DIM)
    lengths, row, padding = ints("cuda", [[9], [1], [4]])
    angles = torch.rand(64, 32, device="cuda")
    arguments = (q, k_cache, v_cache, k, v, *tables(angles), lengths, row, padding)
    flash_attn.flash_attn_with_kvcache(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = flash_attn.flash_attn_with_kvcache(*arguments, return_softmax_lse=True)
    lengths.fill_(40)
    graph.replay()
    assert torch.equal(v_cache[1, 40], v[0, 0])
    assert_attends(result, [(rotated(q[0], angles, [40], True), k_cache[1, 4:41], v_cache[1, 4:41])])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("attention_chunk", {"attention_chunk": 8}),
        ("cp_world_size", {"cp_world_size": 2}),
        ("seqused_q", {"seqused_q": ints("cpu", [1])}),
        ("cache_leftpad", {"cache_leftpad": ints("cpu", [1]), "page_table": ints("cpu", [[0]])}),
        ("block_table and page_table", {"block_table": ints("cpu", [[0]]), "page_table": ints("cpu", [[0]])}),
        ("cache_seqlens", {"cache_seqlens": None}),
        ("cache_seqlens", {"cache_seqlens": 15}),
        ("cache_batch_idx", {"cache_batch_idx": ints("cpu", [0, 0])}),
        ("rotary_sin", {"rotary_cos": torch.ones(16, 8)}),
        ("rotary_cos", {"rotary_cos": torch.ones(4, 8), "rotary_sin": torch.ones(4, 8)}),
        ("v has shape", {"v": normal("cpu", 1, 1, KV_HEADS, DIM)}),
        ("alibi_slopes", {"alibi_slopes": torch.ones(HEADS + 1)}),
        ("page_table", {"cache_seqlens": 15, "page_table": ints("cpu", [[0, 7]])}),
    ],
)
def test_a_refusal_names_the_argument_and_leaves_the_cache_alone(name, change):
    k_cache, v_cache = caches = torch.zeros(2, 1, 16, KV_HEADS, DIM, dtype=torch.bfloat16)
    k, v = normal("cpu", 2, 1, 2, KV_HEADS, DIM)
    arguments = {"k": k, "v": v, "cache_seqlens": 3} | change
    with pytest.raises(ValueError, match=name):
        flash_attn.flash_attn_with_kvcache(normal("cpu", 1, 2, HEADS, DIM), k_cache, v_cache, **arguments)
    assert not caches.any()


def test_options_that_are_switched_off_by_none():
    q, (k, v) = normal("cpu", 1, 2, HEADS, DIM), normal("cpu", 2, 1, 9, KV_HEADS, DIM)
    off = {"softcap": None, "num_splits": None, "window_size": (None, None), "only_qv": False}
    assert torch.equal(flash_attn.flash_attn_func(q, k, v, **off), flash_attn.flash_attn_func(q, k, v))
    with pytest.raises(TypeError, match="v is a NoneType"):
        flash_attn.flash_attn_func(q, k, None)


def test_append_takes_a_strided_last_axis():
    caches = torch.zeros(2, 1, 16, KV_HEADS, DIM, dtype=torch.bfloat16)
    new = normal("cpu", 2, 1, 2, KV_HEADS, 2 * DIM)[..., ::2]
    flash_attn.flash_attn_with_kvcache(normal("cpu", 1, 2, HEADS, DIM), *caches, *new, cache_seqlens=3)
    assert torch.equal(caches[:, :, 3:5], new)
