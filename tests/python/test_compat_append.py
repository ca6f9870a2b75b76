"""`flash_attn_with_kvcache` as it appends to a cache, rotates and skips left padding."""

import re

import pytest

torch = pytest.importorskip("torch")
flash_attn = pytest.importorskip("foveal.compat.flash_attn")

from support.flash_attn import DIM, HEADS, KV_HEADS, assert_attends, ints, normal  # noqa: E402


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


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


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def test_a_compiled_append_needs_no_pages_before_its_chunk(device):
    q, caches = normal(device, 1, 1, HEADS, DIM), normal(device, 2, 1, 16, KV_HEADS, DIM)
    new = normal(device, 2, 1, 1, KV_HEADS, DIM)
    k, v = (cache.clone() for cache in caches)
    result = compiled(flash_attn.flash_attn_with_kvcache)(
        q, k, v, *new, cache_seqlens=ints(device, [40]), block_table=ints(device, [[-1, -1, 0]]),
        attention_chunk=16, return_softmax_lse=True,
    )  # fmt: skip
    assert_attends(result, [(q[0], *torch.cat([caches[:, 0, :8], new[:, 0]], 1))])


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
        ("attention_chunk", {"attention_chunk": -8}),
        ("cp_world_size", {"cp_world_size": 2}),
        ("seqused_q", {"seqused_q": ints("cpu", [1])}),
        ("dynamic_causal", {"dynamic_causal": ints("cpu", [[1]])}),
        ("casual", {"casual": True}),
        ("fa_version", {"fa_version": 5}),
        ("cu_seqlens_k_new", {"cu_seqlens_k_new": ints("cpu", [0, 1, 2])}),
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


def test_append_takes_a_strided_last_axis():
    caches = torch.zeros(2, 1, 16, KV_HEADS, DIM, dtype=torch.bfloat16)
    new = normal("cpu", 2, 1, 2, KV_HEADS, 2 * DIM)[..., ::2]
    flash_attn.flash_attn_with_kvcache(normal("cpu", 1, 2, HEADS, DIM), *caches, *new, cache_seqlens=3)
    assert torch.equal(caches[:, :, 3:5], new)


@pytest.mark.parametrize(
    "padding",
    [
        {"cache_seqlens": [3, -1], "block_table": [[0], [0]]},
        {"cache_seqlens": [3, -5], "cache_batch_idx": [0, 0]},
        {"cache_seqlens": [3, 0], "cache_batch_idx": [0, -1]},
        {"cache_seqlens": [3, 0], "cache_batch_idx": [1, -1], "block_table": [[1], [0]]},
    ],
)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_padding_request_writes_nothing(device, padding, is_ragged):
    caches, new = normal(device, 2, 2, 16, KV_HEADS, DIM), normal(device, 2, 2, 1, KV_HEADS, DIM)
    q, expected = normal(device, 2, 1, HEADS, DIM), caches.clone()
    expected[:, 0, 3] = new[:, 0, 0]
    options = {name: ints(device, values) for name, values in padding.items()}
    if is_ragged:
        new, options["cu_seqlens_k_new"] = new.flatten(1, 2), ints(device, [0, 1, 2])
    no_turn = tables(torch.zeros(4, 8, device=device))
    result = flash_attn.flash_attn_with_kvcache(
        q, *caches, *new, *no_turn, **options, return_softmax_lse=True
    )
    assert torch.equal(caches, expected)
    assert_attends(result, [(q[0], *expected[:, 0, :4]), (q[1], *expected[:, 0, :0])])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("rotary_cos", {"cache_seqlens": [3, 10]}),
        ("rotary_cos", {"rotary_seqlens": [3, -1]}),
        ("cache_seqlens", {"cache_seqlens": [3, 15], "rotary_seqlens": [3, 3]}),
        ("cache_batch_idx", {"cache_batch_idx": [0, 2]}),
        ("cu_seqlens_k_new", {"cu_seqlens_k_new": [0, 2, 5]}),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.timeout(120)
def test_an_append_that_cannot_be_made_stores_nothing(device, name, change, is_compiled, monkeypatch):
    k_cache, v_cache = (normal(device, 2, 16, KV_HEADS, DIM) for _ in range(2))
    q, (k, v) = normal(device, 2, 2, HEADS, DIM), normal(device, 2, 2, 2, KV_HEADS, DIM)
    angles, expected = torch.rand(8, 16, device=device), torch.stack([k_cache, v_cache])
    options = {key: ints(device, values) for key, values in ({"cache_seqlens": [3, 3]} | change).items()}
    new = [x.flatten(0, 1) if "cu_seqlens_k_new" in change else x for x in (k, v)]
    function = flash_attn.flash_attn_with_kvcache
    function = compiled(function) if is_compiled else function

    def call():
        return function(q, k_cache, v_cache, *new, *tables(angles), **options, return_softmax_lse=True)

    monkeypatch.setenv("FOVEAL_CHECK", "1")
    with pytest.raises(ValueError, match=f"request 1 .*{name}"):
        call()
    assert torch.equal(torch.stack([k_cache, v_cache]), expected)

    monkeypatch.delenv("FOVEAL_CHECK")
    if device == "cpu":  # It always checks.
        return
    out, lse = call()
    expected[0, 0, 3:5], expected[1, 0, 3:5] = rotated(k[0], angles, [3, 4], True), v[0]
    assert torch.equal(torch.stack([k_cache, v_cache]), expected)
    assert out[1].isnan().all()
    assert lse[1].isnan().all()
    assert_attends((out[:1], lse[:1]), [(rotated(q[0], angles, [3], True), *expected[:, 0, :5])])


def test_compiled_code_checks_the_table_before_it_appends():
    k_cache, v_cache = (torch.zeros(2, 4, KV_HEADS, DIM, dtype=torch.bfloat16) for _ in range(2))
    q, (k, v) = normal("cpu", 1, 1, HEADS, DIM), normal("cpu", 2, 1, 1, KV_HEADS, DIM)
    function = compiled(flash_attn.flash_attn_with_kvcache)
    with pytest.raises(ValueError, match="page_table"):
        function(q, k_cache, v_cache, k, v, cache_seqlens=ints("cpu", [5]), block_table=ints("cpu", [[9, 0]]))
    assert not k_cache.any()
    assert not v_cache.any()


def test_left_padding_in_pages(device):
    q, caches = normal(device, 2, 2, HEADS, DIM), normal(device, 2, 6, 8, KV_HEADS, DIM)
    table, new = ints(device, [[5, 0, 2], [1, 4, 2**31 - 1]]), normal(device, 2, 2, 2, KV_HEADS, DIM)
    result = flash_attn.flash_attn_with_kvcache(
        q, *caches, *new, cache_seqlens=ints(device, [22, 9]), cache_leftpad=ints(device, [11, 0]),
        page_table=table, causal=True, return_softmax_lse=True,
    )  # fmt: skip
    first, second = (caches[:, pages].flatten(1, 2) for pages in (table[0], table[1, :2]))
    assert torch.equal(first[:, 22:], new[:, 0])
    assert_attends(result, [(q[0], *first[:, 11:]), (q[1], *second[:, :11])], causal=True)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_keys_that_are_a_part_of_the_values_are_written_last(device, is_compiled):
    q, qv, cache = (
        normal(device, 1, 2, HEADS, 16),
        normal(device, 1, 2, HEADS, DIM),
        normal(device, 1, 9, 1, DIM),
    )
    k, v, expected = normal(device, 1, 2, 1, 16), normal(device, 1, 2, 1, DIM), cache.clone()
    expected[:, 5:7] = torch.cat([k, v[..., 16:]], -1)

    def attend(cache):
        return flash_attn.flash_attn_with_kvcache(
            q, cache[..., :16], cache, k, v, qv=qv, cache_seqlens=5, softmax_scale=0.1
        )

    # Finding out that two tensors share memory breaks the graph.
    out = (torch.compile(attend, backend="aot_eager") if is_compiled else attend)(cache)
    assert torch.equal(cache, expected)
    rows = expected[:, :7]
    assert torch.equal(out, flash_attn.flash_attn_func(q, rows[..., :16], rows, qv=qv, softmax_scale=0.1))


def test_inductor_appends_in_place(device):
    q, (k, v) = normal(device, 2, 1, HEADS, DIM), normal(device, 2, 2, 1, KV_HEADS, DIM)
    caches = [normal(device, 3, 16, KV_HEADS, DIM) for _ in range(2)]
    copies, rotary = [cache.clone() for cache in caches], tables(torch.rand(16, 8, device=device))
    lengths = ints(device, [9, 0])
    torch.compiler.reset()
    function = torch.compile(flash_attn.flash_attn_with_kvcache, fullgraph=True)
    function(q, *caches, k, v, *rotary, lengths)
    with torch.profiler.profile() as profile:
        out = function(q, *caches, k, v, *rotary, lengths)
    assert torch.equal(out, flash_attn.flash_attn_with_kvcache(q, *copies, k, v, *rotary, lengths))
    assert all(map(torch.equal, caches, copies))
    assert not [event.name for event in profile.events() if re.search("fused|copy_", event.name)]


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float16])
def test_an_append_keeps_the_type_of_its_queries(device, dtype, is_compiled):
    q, k, v, k_cache, v_cache = (
        normal(device, 1, tokens, heads, DIM).to(dtype)
        for tokens, heads in [(1, HEADS), *[(1, KV_HEADS)] * 2, *[(16, KV_HEADS)] * 2]
    )
    function = flash_attn.flash_attn_with_kvcache
    out = (compiled(function) if is_compiled else function)(q, k_cache, v_cache, k, v, cache_seqlens=3)
    assert torch.equal(k_cache[:, 3:4].float(), k.float())
    assert torch.equal(v_cache[:, 3:4].float(), v.float())
    assert torch.equal(out, function(q, k_cache, v_cache, cache_seqlens=ints(device, [4])))
