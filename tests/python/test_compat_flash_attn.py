"""FlashAttention's interface, against the reference run on one plainly laid out request at a time."""

import numpy as np
import pytest
from support import assert_close

import foveal
from foveal import reference

torch = pytest.importorskip("torch")
flash_attn = pytest.importorskip("foveal.compat.flash_attn")
flash_attn_3 = pytest.importorskip("foveal.compat.flash_attn_interface")

from support.flash_attn import DIM, HEADS, KV_HEADS, assert_attends, ints, normal  # noqa: E402


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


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
    fp8 = e4m3 and device != "cpu"
    assert_attends(result, requests, fp8, scale=0.15 if e4m3 else 0.1, causal=True, sink=sinks.float())


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "float64"])
def test_only_sinks_of_fp64_take_an_operator_of_pytorch(device, name):
    q, k, v = normal(device, 1, 5, HEADS, DIM), *normal(device, 2, 1, 33, KV_HEADS, DIM)
    sinks = normal(device, HEADS).to(getattr(torch, name))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = flash_attn.flash_attn_func(q, k, v, sinks=sinks, return_attn_probs=True)
    computing = {"aten::copy_", "aten::logaddexp", "aten::masked_fill"}
    operators = {event.name for event in profile.events()}
    assert operators & computing == ({"aten::copy_"} if name == "float64" else set())
    assert_attends(result[:2], zip(q, k, v, strict=True), sink=sinks.float())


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


def test_qv_with_separate_keys_and_values(device):
    (q, qv), (k, v) = normal(device, 2, 1, 5, HEADS, DIM), normal(device, 2, 1, 50, KV_HEADS, DIM)
    result = flash_attn.flash_attn_func(q, k, v, qv=qv, return_softmax_lse=True)
    assert_attends(result, [(torch.cat([q, qv], -1)[0], torch.cat([k, v], -1)[0], v[0])])


@pytest.mark.parametrize("choice", [{"cache_batch_idx": [2]}, {"block_table": [[2]]}])
def test_without_lengths_a_cache_is_full(device, choice):
    q, k, v = normal(device, 1, 2, HEADS, DIM), *normal(device, 2, 3, 20, KV_HEADS, DIM)
    choice = {name: ints(device, values) for name, values in choice.items()}
    result = flash_attn.flash_attn_with_kvcache(q, k, v, **choice, return_softmax_lse=True)
    assert_attends(result, [(q[0], k[2], v[2])])


def test_options_that_are_switched_off_by_none():
    q, (k, v) = normal("cpu", 1, 2, HEADS, DIM), normal("cpu", 2, 1, 9, KV_HEADS, DIM)
    off = {"softcap": None, "num_splits": None, "window_size": (None, None), "only_qv": False}
    assert torch.equal(flash_attn.flash_attn_func(q, k, v, **off), flash_attn.flash_attn_func(q, k, v))
    with pytest.raises(TypeError, match="v is a NoneType"):
        flash_attn.flash_attn_func(q, k, None)


def test_packed_tensors(device):
    qkv, offsets = normal(device, 2, 9, 3, HEADS, DIM), ints(device, [0, 9, 18])
    flat, options = qkv.flatten(0, 1), (0.0, 0.2, True, (-1, -1), 0.0, None, False, True)
    for result in (
        flash_attn.flash_attn_qkvpacked_func(qkv, *options),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options),
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, offsets, 9, *options),
        flash_attn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], offsets, offsets, 9, 9, *options),
        flash_attn_3.flash_attn_qkvpacked_func(qkv, 0.2, True, return_attn_probs=True),
    ):
        assert_attends(result[:2], [request.unbind(1) for request in qkv], scale=0.2, causal=True)
    with pytest.raises(ValueError, match="kv has shape"):
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)


def test_combine(device):
    q, (k, v) = normal(device, 2, 5, HEADS, DIM), normal(device, 2, 2, 40, KV_HEADS, DIM)
    parts = [reference.attention(q, k[:, keys], v[:, keys]) for keys in (slice(9), slice(0), slice(9, 40))]
    outs, lses = (torch.tensor(np.stack(each)).to(device, torch.float32) for each in zip(*parts, strict=True))
    result = flash_attn.flash_attn_combine(outs, lses.mT.contiguous().mT, out_dtype=torch.bfloat16)
    assert result[0].dtype == torch.bfloat16
    assert_close(result, reference.attention(q, k, v))
    with pytest.raises(NotImplementedError, match="seqused"):
        flash_attn.flash_attn_combine(outs, lses, seqused=ints(device, [5, 5]))


def test_version_3_has_its_own_order_and_results(device):
    q, (k, v) = normal(device, 1, 9, HEADS, DIM), normal(device, 2, 1, 5, KV_HEADS, DIM)
    expected = reference.attention(q, k, v, scale=0.125, causal=True)
    offsets, options = ints(device, [[0, 9], [0, 5]]), {"softmax_scale": 0.125, "causal": True}
    for out, lse in (
        flash_attn_3.flash_attn_func(q, k, v, 0.125, True, return_attn_probs=True),
        flash_attn_3.flash_attn_varlen_func(
            q[0], k[0], v[0], *offsets, 9, 5, None, None, 0.125, True, return_attn_probs=True
        ),
        flash_attn_3.flash_attn_with_kvcache(q, k, v, *[None] * 16, 0.125, True, return_softmax_lse=True),
        flash_attn.flash_attn_func(q, k, v, **options, fa_version=3, return_attn_probs=True),
        flash_attn.flash_attn_varlen_func(q, k, v, None, **options, ver=3, return_softmax_lse=True),
    ):
        assert lse[..., :4].isneginf().all()
        assert_close((out.view_as(q), lse.mT.view(1, 9, HEADS)), expected)
    with pytest.raises(TypeError, match="flash_attn_interface"):
        flash_attn.flash_attn_func(q, k, v, 0.125, True)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn.flash_attn_func(q, k, v, 0.125, causal=True, fa_version=3)


def test_one_split_is_batch_invariant(device, monkeypatch):
    calls, attend = [], foveal.attention
    monkeypatch.setattr(
        foveal, "attention", lambda *a, **options: calls.append(options) or attend(*a, **options)
    )
    q, (k, v) = normal(device, 300, 8, 128), normal(device, 2, 2, 900, 1, 128)
    lengths = ints(device, [900, 700])
    alone, among = (
        flash_attn.flash_attn_varlen_func(
            q[:end], k[:count], v[:count], ints(device, [0, 1, end][: count + 1]), seqused_k=lengths[:count],
            num_splits=1,
        )
        for count, end in ((1, 1), (2, 300))
    )  # fmt: skip
    assert torch.equal(alone[0], among[0])
    flash_attn.flash_attn_with_kvcache(q[:2, None], k, v, num_splits=1)
    flash_attn.flash_attn_func(q[:2, None], k, v, num_splits=1)
    assert [options["batch_invariant"] for options in calls] == [True] * 4


@pytest.mark.filterwarnings("error")
def test_latent_attention_without_rope_reads_the_cache_in_place(device, monkeypatch):
    caches, attend = [], foveal.attention
    monkeypatch.setattr(
        foveal, "attention", lambda *a, **options: caches.append(a[1]) or attend(*a, **options)
    )
    qv, v = normal(device, 2, 16, 512), normal(device, 80, 1, 1, 512)
    offsets, lengths, table = (
        ints(device, [0, 1, 2]),
        ints(device, [40, 7]),
        ints(device, range(80)).view(2, 40),
    )
    requests = [(qv[:1], v[:40, 0], v[:40, 0]), (qv[1:], v[40:47, 0], v[40:47, 0])]
    vllm = flash_attn.flash_attn_varlen_func(
        q=qv.new_zeros(2, 16, 64), k=v[..., :64], v=v, q_v=qv, cu_seqlens_q=offsets, seqused_k=lengths,
        block_table=table, fa_version=3, return_softmax_lse=True,
    )  # fmt: skip
    assert_attends(vllm, requests, scale=64**-0.5)
    sglang = flash_attn.flash_attn_with_kvcache(
        q=None, k_cache=None, v_cache=v, qv=qv, only_qv=True, cu_seqlens_q=offsets, cache_seqlens=lengths,
        page_table=table, return_softmax_lse=True,
    )  # fmt: skip
    assert_attends(sglang, requests)
    assert [cache.data_ptr() for cache in caches] == [v.data_ptr()] * 2


def test_keys_that_are_a_part_of_the_values_add_their_product(device):
    q, qv = (torch.randint(-4, 5, (1, 3, HEADS, dim)).to(device, torch.bfloat16) / 4 for dim in (32, DIM))
    v = normal(device, 1, 50, KV_HEADS, DIM)
    result = flash_attn.flash_attn_func(q, v[..., 8:40], v, qv=qv, return_softmax_lse=True)
    assert_attends(result, [(torch.cat([q, qv], -1)[0], torch.cat([v[..., 8:40], v], -1)[0], v[0])])


def test_a_steps_layers_share_one_plan(device, monkeypatch):
    plans, plan = [], foveal.plan
    monkeypatch.setattr(
        foveal, "plan", lambda *args, **options: plans.append(plan(*args, **options)) or plans[-1]
    )
    k, v = normal(device, 2, 2, 300, KV_HEADS, DIM)
    buffer = torch.empty(3, dtype=torch.int32, device=device)
    for step, (offsets, lengths) in enumerate([([0, 7, 11], [300, 5]), ([0, 1, 11], [20, 250])]):
        offsets, lengths = ints(device, offsets), ints(device, lengths)
        buffer.copy_(
            flash_attn.get_scheduler_metadata(2, 10, 300, HEADS, KV_HEADS, DIM, lengths, causal=True)
        )
        for q in normal(device, 3, 11, HEADS, DIM):
            out = flash_attn.flash_attn_varlen_func(
                q, k, v, offsets, seqused_k=lengths, causal=True, scheduler_metadata=buffer
            )
            assert torch.equal(
                out, foveal.attention(q, k, v, cu_seqlens_q=offsets, seqlens_k=lengths, causal=True)[0]
            )
        assert len(plans) == step + 1


@pytest.mark.parametrize("causal", [False, True])
def test_ranks_of_a_dealt_cache_add_up(device, causal):
    ranks, totals = 3, [40, 5]
    q, (k, v) = normal(device, 11, HEADS, DIM), normal(device, 2, 2, 42, KV_HEADS, DIM)
    offsets, parts = ints(device, [0, 7, 11]), []
    for rank in range(ranks):
        lengths = ints(device, [len(range(rank, total, ranks)) for total in totals])
        metadata = flash_attn.get_scheduler_metadata(2, 7, 14, HEADS, KV_HEADS, DIM, lengths, causal=causal)
        out, lse = flash_attn.flash_attn_varlen_func(
            q, k[:, rank::ranks], v[:, rank::ranks], offsets, seqused_k=lengths, causal=causal, fa_version=3,
            block_table=ints(device, [[0], [1]]), scheduler_metadata=metadata, return_softmax_lse=True,
            cp_world_size=ranks, cp_rank=rank, cp_tot_seqused_k=ints(device, totals),
        )  # fmt: skip
        parts.append((out.float(), lse.T))
    out, lse = foveal.merge(*zip(*parts, strict=True))
    expected = reference.attention(
        q, k, v, cu_seqlens_q=offsets, seqlens_k=ints(device, totals), causal=causal
    )
    torch.testing.assert_close(out.cpu().double(), torch.tensor(expected[0]), rtol=0, atol=0.02)
    torch.testing.assert_close(lse.cpu().double(), torch.tensor(expected[1]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("queries", [1, 3])
def test_a_shard_needs_no_mask_only_if_its_requests_have_one_query(device, queries):
    q, (k, v) = normal(device, 2 * queries, HEADS, DIM), normal(device, 2, 2, 10, KV_HEADS, DIM)
    shard = {"cp_world_size": 2, "cp_rank": 1, "cp_tot_seqused_k": ints(device, [20, 9]), "causal": True}
    arguments = q, k, v, ints(device, [0, queries, 2 * queries])
    told, untold = (
        flash_attn.flash_attn_varlen_func(
            *arguments, max_seqlen_q=most, seqused_k=ints(device, [10, 4]), **shard
        )
        for most in (1, None)
    )
    torch.testing.assert_close(told, untold, rtol=0, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float64])
def test_flags_and_padding_of_any_type(device, dtype):
    q, (k, v) = normal(device, 4, 5, HEADS, DIM), normal(device, 2, 4, 9, KV_HEADS, DIM)
    numbers = ints(device, [0, 1, 0, 1])
    for name in ("dynamic_causal", "cache_leftpad"):
        expected = flash_attn.flash_attn_with_kvcache(q, k, v, **{name: numbers})
        assert torch.equal(flash_attn.flash_attn_with_kvcache(q, k, v, **{name: numbers.to(dtype)}), expected)
        with pytest.raises(ValueError, match=rf"{name} has shape \[3\]; expected \[4\]"):
            flash_attn.flash_attn_with_kvcache(q, k, v, **{name: numbers[:3]})


def test_the_largest_chunk_is_none(device):
    q, k, v = normal(device, 3, 1, 20, HEADS, DIM)
    result = flash_attn.flash_attn_func(q, k, v, attention_chunk=2**31 - 1, return_softmax_lse=True)
    assert_attends(result, [(q[0], k[0], v[0])])


def test_the_result_may_replace_qv(device):
    (q, qv), (k, v) = normal(device, 2, 1, 5, HEADS, DIM), normal(device, 2, 1, 50, KV_HEADS, DIM)
    expected = flash_attn.flash_attn_func(q, k, v, qv=qv)
    assert flash_attn.flash_attn_func(q, k, v, qv=qv, out=qv) is qv
    assert torch.equal(qv, expected)


def test_e4m3_queries_into_fp16(device):
    q, k, v = normal(device, 3, 1, 20, HEADS, DIM).to(torch.float8_e4m3fn)
    given = torch.empty(q.shape, dtype=torch.float16, device=device)
    result = flash_attn.flash_attn_func(q, k, v, out=given, return_softmax_lse=True)
    assert result[0] is given
    assert_attends(result, [(q[0].float(), k[0].float(), v[0].float())], fp8=device != "cpu")


def test_e4m3_queries_reach_foveal_as_they_are(monkeypatch):
    calls, attention = [], foveal.attention
    monkeypatch.setattr(
        foveal, "attention", lambda *args, **options: calls.append(args) or attention(*args, **options)
    )
    q, k, v = normal("cpu", 3, 1, 20, HEADS, DIM).to(torch.float8_e4m3fn)
    assert flash_attn.flash_attn_func(q, k, v, q_descale=torch.ones(1, HEADS)).dtype == torch.bfloat16
    assert calls[0][0] is q


@pytest.mark.parametrize("form", ["padded", "ragged", "paged"])
@pytest.mark.parametrize(
    ("chunk", "causal", "flags"),
    [(7, False, None), (7, True, None), (0, True, [0, 1, 0]), (16, False, [1, 0, 1])],
)
def test_unused_queries_chunks_and_causality_by_request(device, form, chunk, causal, flags):
    q, k, v = normal(device, 3, 20, HEADS, DIM), *normal(device, 2, 3, 32, KV_HEADS, DIM)
    used_q, used_k = [20, 6, 15], [32, 19, 9]
    arguments = {"q": q, "k": k, "v": v, "cu_seqlens_q": None}
    if form != "padded":
        arguments |= {"q": q.flatten(0, 1), "cu_seqlens_q": ints(device, [0, 20, 40, 60])}
    if form == "ragged":
        arguments |= {
            "k": k.flatten(0, 1),
            "v": v.flatten(0, 1),
            "cu_seqlens_k": ints(device, [0, 32, 64, 96]),
        }
    elif form == "paged":
        arguments |= {"k": k.flip(0), "v": v.flip(0), "page_table": ints(device, [[2], [1], [0]])}
    out = flash_attn.flash_attn_varlen_func(
        **arguments,
        seqused_q=ints(device, used_q),
        seqused_k=ints(device, used_k),
        causal=causal,
        attention_chunk=chunk,
        dynamic_causal=flags and ints(device, flags),
    )

    mask = torch.zeros(3, 20, 1, 32, dtype=torch.bool)
    for request, (queries, keys) in enumerate(zip(used_q, used_k, strict=True)):
        position, key = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
        sees = (position // (chunk or 99) == key // (chunk or 99)) | (chunk == 0)
        is_causal = flags[request] if flags else causal
        mask[request, :queries, 0, :keys] = sees & (key <= position) if is_causal else sees
    assert_close((out.view(q.shape),), reference.attention(q, k, v, mask=mask)[:1])


def test_a_chunk_counts_from_the_end_of_the_left_padding(device):
    q, k, v = normal(device, 1, 1, HEADS, DIM), *normal(device, 2, 1, 32, KV_HEADS, DIM)
    result = flash_attn.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=30, cache_leftpad=ints(device, [3]), attention_chunk=8, return_softmax_lse=True
    )
    assert_attends(result, [(q[0], k[0, 27:30], v[0, 27:30])])


def test_a_strided_last_axis(device):
    q, k, v = normal(device, 3, 1, 20, HEADS, 2 * DIM)[..., ::2]
    assert_attends(flash_attn.flash_attn_func(q, k, v, return_softmax_lse=True), [(q[0], k[0], v[0])])
    with pytest.warns(UserWarning, match="strided last axis"):
        result = flash_attn.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True)
    assert_attends(result, [(q[0], k[0], v[0])])
