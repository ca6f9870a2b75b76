"""The back ends on SGLang's own caches and layers, driven as by its runners: on a GPU, in CUDA graphs."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_parallel

import foveal
from foveal import reference
from foveal.integrations.sglang import _support
from foveal.integrations.sglang._dense import DenseBackend
from foveal.integrations.sglang._latent import LatentBackend
from foveal.integrations.sglang._sparse import SparseBackend
from foveal.integrations.sglang._trees import DraftStep

PAGE, CONTEXT, REQUESTS, HEADS, TOP_K, CHUNK = 64, 512, 4, 16, 128, 48
SLOTS, E4M3 = CONTEXT * REQUESTS, torch.float8_e4m3fn


class Model:
    """Two attention layers, and a copy of each token's inputs from which to work out the right result."""

    def __init__(self, kind, dtype, device):
        self.kind, self.device = kind, device
        common = {"size": SLOTS, "page_size": PAGE, "dtype": dtype, "layer_num": 2, "device": device}
        common["enable_memory_saver"] = False
        latent = {**common, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
        if kind is DenseBackend:
            self.pool = MHATokenToKVPool(**common, head_num=2, head_dim=128)
            self.layers = [
                RadixAttention(HEADS, 128, 0.1, 2, i, 20.0, sliding_window_size=90) for i in range(2)
            ]
            for layer in self.layers if dtype == E4M3 else ():
                layer.k_scale, layer.v_scale = torch.tensor(0.5, device=device), 0.25
        else:
            self.pool = (
                MLATokenToKVPool(**latent)
                if kind is LatentBackend
                else DSATokenToKVPool(
                    **latent, index_head_dim=128, kv_cache_dim=656 if dtype == E4M3 else 576
                )
            )
            self.layers = [RadixAttention(HEADS, 576, 0.05, 1, i, v_head_dim=512) for i in range(2)]
        self.indexer = Indexer.__new__(Indexer)  # Without its projections.
        torch.nn.Module.__init__(self.indexer)
        vars(self.indexer).update(index_topk=TOP_K, num_init_tokens=0, num_local_tokens=0, linear_gate=None)

        pages = torch.randperm(SLOTS // PAGE).view(REQUESTS, -1, 1) + 1
        self.slots = (pages * PAGE + torch.arange(PAGE)).flatten(1).to(device, torch.int32)
        self.index_keys = torch.randn(SLOTS + PAGE, 128, device=device)
        if kind is SparseBackend:
            for layer in range(2):
                cache = self.pool.get_index_k_with_scale_buffer(layer).view(-1, PAGE, 132)
                foveal.write_cache(
                    cache, self.index_keys, torch.arange(SLOTS + PAGE, device=device), kv_format="index_fp8"
                )
            self.index_keys = foveal.read_cache(
                cache, torch.arange(SLOTS + PAGE, device=device), kv_format="index_fp8", dtype=torch.float32
            )
        config = SimpleNamespace(architectures=["DeepseekV32ForCausalLM"], index_topk=TOP_K)
        self.backend = kind(
            SimpleNamespace(
                req_to_token_pool=SimpleNamespace(req_to_token=self.slots),
                token_to_kv_pool=self.pool,
                runner_ids=None,
                dtype=torch.bfloat16,
                kv_cache_dtype=dtype,
                page_size=PAGE,
                model=SimpleNamespace(modules=lambda: [self, *self.layers]),
                model_config=SimpleNamespace(hf_config=config, attention_chunk_size=CHUNK),
            )
        )

    def batch(self, requests, prefixes, counts):
        def ints(values):
            return torch.tensor(values, device=self.device)

        lengths = [prefix + count for prefix, count in zip(prefixes, counts, strict=True)]
        new = [self.slots[r, p:n] for r, p, n in zip(requests, prefixes, lengths, strict=True)]
        tokens, layer = sum(counts), self.layers[0]

        def normal(*shape):
            return torch.randn(tokens, *shape).to(self.device, torch.bfloat16)

        return SimpleNamespace(
            forward_mode=ForwardMode.DECODE if max(counts) == 1 else ForwardMode.EXTEND,
            batch_size=len(requests),
            req_pool_indices=ints(requests),
            seq_lens=ints(lengths),
            seq_lens_cpu=torch.tensor(lengths),
            extend_seq_lens=ints(counts),
            extend_seq_lens_cpu=counts,
            out_cache_loc=torch.cat(new).long(),
            out_cache_loc_is_physical=True,
            bidir_blocks=None,
            attn_attend_prefix_cache=None,
            mha_return_lse=False,
            q=normal(HEADS, layer.qk_head_dim),
            k=normal(layer.tp_k_head_num, layer.qk_head_dim),
            v=normal(layer.tp_k_head_num, layer.v_head_dim),
            index_q=normal(32, 128).to(E4M3),
            index_weights=normal(32, 1).float(),
        )

    def forward(self, batch):
        for layer in self.layers:
            extras = {}
            if self.kind is SparseBackend:
                select = (
                    self.indexer._get_topk_paged
                    if batch.forward_mode.is_decode()
                    else self.indexer._get_topk_ragged
                )
                extras["topk_indices"] = select(
                    batch, layer.layer_id, batch.index_q, batch.index_weights, None
                )
            out = self.backend.forward(batch.q, batch.k.clone(), batch.v.clone(), layer, batch, **extras)
        return out.view(-1, HEADS, layer.v_head_dim), extras.get("topk_indices")

    def check(self, batch, out, chosen):
        """Against the reference on the last layer's cache, after checking that the new rows are in it."""
        layer, cache = self.layers[1], self.pool.layer_router.read(1)
        keys = cache.key()
        if keys.shape[-1] == 656:
            everything = torch.arange(len(keys), device=self.device)
            keys = foveal.read_cache(keys[:, 0], everything, kv_format="v32_fp8")[:, None]
        keys = keys.float() * (1 if layer.k_scale is None else layer.k_scale)
        torch.testing.assert_close(keys[batch.out_cache_loc], batch.k.float(), rtol=0.07, atol=0.01)
        values = (
            cache.value().float() * (layer.v_scale or 1) if self.kind is DenseBackend else keys[..., :512]
        )
        table, offsets = self.slots[batch.req_pool_indices], [0, *batch.extend_seq_lens.cumsum(0).tolist()]
        layout = {"page_table": table, "seqlens_k": batch.seq_lens, "cu_seqlens_q": torch.tensor(offsets)}
        if chosen is None:
            scores = {"window": (90, 0), "softcap": 20.0} if self.kind is DenseBackend else {}
            expected = reference.attention(
                batch.q, keys[:, None], values[:, None], **layout, **scores, scale=layer.scaling, causal=True
            )
        else:
            best = reference.select_tokens(
                batch.index_q.float(), self.index_keys[:, None], batch.index_weights[..., 0], TOP_K, **layout
            )
            # FP8 tensor cores may swap the last key that is chosen with the first that isn't.
            assert max(len(set(a) ^ set(b)) for a, b in zip(chosen.tolist(), best.tolist(), strict=True)) <= 4
            expected = reference.sparse_attention(batch.q, keys[:, 0], chosen, scale=layer.scaling)
        right = torch.tensor(expected[0])
        assert (out.cpu() - right).norm() < 3e-3 * right.norm()


@contextlib.contextmanager
def without_synchronising(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and torch.cuda.device_count() == 0:
        pytest.skip("no GPU")
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=["bf16", "fp8"])
@pytest.mark.parametrize("kind", [DenseBackend, LatentBackend, SparseBackend])
def test_prompts_then_replayed_decodes(kind, dtype, device, monkeypatch):
    plans, plan = [], foveal.plan
    monkeypatch.setattr(foveal, "plan", lambda *args, **options: plans.append(1) or plan(*args, **options))
    with get_parallel().override(attn_dcp_size=1):
        model = Model(kind, dtype, device)
    backend = model.backend

    # As SGLang does, capture on requests that only pad, before there are real ones.
    backend.init_cuda_graph_state(REQUESTS, REQUESTS)
    static = model.batch([0, 0], [0, 0], [1, 1])
    backend.init_forward_metadata_out_graph(static, in_capture=True)

    def decode():
        backend.init_forward_metadata_in_graph(static)
        return model.forward(static)

    if device == "cuda":
        decode()
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # SGLang has chosen its kernels by now.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = decode()

    for batch in (model.batch([2, 1], [0, 0], [130, 63]), model.batch([3, 2], [0, 130], [5, 61])):
        plans.clear()
        with without_synchronising(device):
            backend.init_forward_metadata(batch)
            result = model.forward(batch)
        assert len(plans) == 1
        model.check(batch, *result)

    for batch in (model.batch([1, 2], [63, 191], [1, 1]), model.batch([2, 3], [192, 5], [1, 1])):
        for name, value in vars(batch).items():
            if isinstance(value, torch.Tensor):
                getattr(static, name).copy_(value)
        with without_synchronising(device):
            backend.init_forward_metadata_out_graph(static)
            result = decode() if device == "cpu" else graph.replay() or captured
        model.check(batch, *result)


def test_the_indexer_of_a_padded_prompt(device):
    """SGLang pads a prompt to the size of its graph, and takes all keys of a short one unscored."""
    with get_parallel().override(attn_dcp_size=1):
        model = Model(SparseBackend, torch.bfloat16, device)
    batch, padded = model.batch([2, 1], [60, 0], [9, 3]), model.batch([0], [0], [16])
    model.backend.init_forward_metadata(batch)
    chosen = torch.zeros(16, TOP_K, dtype=torch.int32, device=device)
    model.indexer._get_topk_ragged(batch, 0, padded.index_q, padded.index_weights, None, chosen, x=None)
    expected = torch.full_like(chosen, -1)
    for token, (request, keys) in enumerate([(2, n) for n in range(61, 70)] + [(1, n) for n in (1, 2, 3)]):
        expected[token, :keys] = model.slots[request, :keys]
    assert torch.equal(chosen, expected)
    assert torch.equal(
        model.backend.get_indexer_metadata(0, batch).topk_transform(None, TOP_K), expected[:12]
    )


def assert_sees(model, batch, out, tokens):
    """`tokens` has each query's request and position, and the places and positions of its keys."""
    layer, cache = model.layers[1], model.pool.layer_router.read(1)
    keys = cache.key().float().cpu()
    values = cache.value().float().cpu() if model.kind is DenseBackend else keys[..., :512]
    for q, found, (request, position, places, positions) in zip(batch.q, out.cpu(), tokens, strict=True):
        first = position - 90 if model.kind is DenseBackend else 0
        first = max(first, position // CHUNK * CHUNK if layer.use_irope else 0)
        slots = model.slots[request].cpu()[
            [p for p, at in zip(places, positions, strict=True) if at >= first]
        ]
        scores = {"scale": layer.scaling, "softcap": layer.logit_cap}
        right = torch.tensor(
            reference.attention(q[None, None], keys[None, slots], values[None, slots], **scores)[0]
        )
        assert (found - right).norm() < 6e-3 * right.norm()


def prefilled(kind, device, lengths, is_chunked=False):
    with get_parallel().override(attn_dcp_size=1):
        model = Model(kind, torch.bfloat16, device)
    for layer in model.layers:
        layer.use_irope = is_chunked
    batch = model.batch(range(len(lengths)), [0] * len(lengths), lengths)
    model.backend.init_forward_metadata(batch)
    model.forward(batch)
    return model


@pytest.mark.parametrize("kind", [DenseBackend, LatentBackend])
@pytest.mark.parametrize(
    ("mode", "is_chunked"), [(TreeMaskMode.FULL_MASK, False), (TreeMaskMode.QLEN_ONLY, True)]
)
def test_a_tree_is_verified(kind, mode, is_chunked, device, monkeypatch):
    """Its tokens stand at their depths, which here cross a chunk's edge and a page's."""
    monkeypatch.setattr("foveal.integrations.sglang._trees.default_tree_mask_mode", lambda: mode)
    lengths, lines = [190, 7], [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 1, 3, 5]]
    model = prefilled(kind, device, lengths, is_chunked)
    tree = torch.tensor([[key in line for key in range(6)] for line in lines])
    rows = [torch.cat([torch.ones(6, n * (mode == TreeMaskMode.FULL_MASK)).bool(), tree], 1) for n in lengths]
    batch = model.batch([0, 1], lengths, [6, 6])
    batch.forward_mode, batch.seq_lens = ForwardMode.TARGET_VERIFY, batch.seq_lens - 6
    batch.seq_lens_cpu -= 6
    mask = torch.cat([each.flatten() for each in rows]).to(device)
    batch.spec_info = SimpleNamespace(draft_token_num=6, topk=2, custom_mask=mask)
    tokens = [
        (request, n + len(line) - 1, [*range(n), *(n + key for key in line)], range(n + len(line)))
        for request, n in enumerate(lengths)
        for line in lines
    ]
    model.backend.init_cuda_graph_state(REQUESTS, 6 * REQUESTS)
    for steps in (
        ["init_forward_metadata"],
        ["init_forward_metadata_out_graph", "init_forward_metadata_in_graph"],
    ):
        with without_synchronising(device):
            for step in steps:
                getattr(model.backend, step)(batch)
            out, _ = model.forward(batch)
        assert_sees(model, batch, out, tokens)


def test_a_draft_models_branches_lie_on_pages_of_their_own(device):
    """The first request's branches take two pages each, and the second's one."""
    lengths, strides = [126, 7], [2 * PAGE, PAGE]
    model = prefilled(DenseBackend, device, [CONTEXT, CONTEXT])
    model.backend.grow(DraftStep(branches=3, steps=4, step=2, page_size=PAGE))
    batch = model.batch([0, 1], lengths, [3, 3])
    batch.forward_mode, batch.seq_lens = ForwardMode.DECODE, batch.seq_lens - 3
    batch.seq_lens_cpu -= 3
    tokens = [
        (request, n + 2, [*range(n), *(n + branch * stride + step for step in range(3))], range(n + 3))
        for request, (n, stride) in enumerate(zip(lengths, strides, strict=True))
        for branch in range(3)
    ]
    batch.out_cache_loc = torch.stack([model.slots[token[0], token[2][-1]] for token in tokens]).long()
    model.backend.init_forward_metadata(batch)
    assert_sees(model, batch, model.forward(batch)[0], tokens)


@pytest.mark.parametrize("pattern", ["chunks", "images", "blocks"])
def test_a_prompt_with(pattern, device):
    model = prefilled(DenseBackend, device, [100], is_chunked=pattern == "chunks")
    batch, spans = model.batch([0, 1], [100, 0], [50, 9]), []
    if pattern == "images":
        model.backend._has_image_spans, spans = True, [(104, 120), (130, 133)]
        image = SimpleNamespace(is_image=lambda: True, offsets=spans)
        batch.mm_inputs = [SimpleNamespace(mm_items=[image]), None]
    elif pattern == "blocks":
        batch.bidir_blocks, spans = [(110, 140), (-1, -1)], [(0, 109), (110, 139)]
    ends = [max([p, *(last for first, last in spans if first <= p <= last)]) + 1 for p in range(100, 150)]
    tokens = [(0, p, range(end), range(end)) for p, end in enumerate(ends, 100)]
    tokens += [(1, p, range(p + 1), range(p + 1)) for p in range(9)]
    model.backend.init_forward_metadata(batch)
    assert_sees(model, batch, model.forward(batch)[0], tokens)


def test_an_argument_of_a_layer_is_honoured_or_refused():
    model = Model(DenseBackend, torch.bfloat16, "cpu")
    batch = model.batch([1], [0], [5])
    model.backend.init_forward_metadata(batch)

    def attend(**extras):
        return model.backend.forward(batch.q, batch.k, batch.v, model.layers[0], batch, **extras)

    assert attend(score_mod=None).any()
    assert not attend(sinks=torch.full((HEADS,), 200.0)).any()
    with pytest.raises(ValueError, match="rel_bias"):
        attend(rel_bias=batch.q)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"is_cross_attention": True}, "cross-attention"),
        ({"logit_cap": 5.0, "logit_capping_method": "clip"}, "logit_capping_method"),
        ({"out_dtype": torch.float32}, "out_dtype"),
    ],
)
def test_layers_that_are_refused(option, message):
    with pytest.raises(ValueError, match=message):
        _support._check_layer(RadixAttention(4, 64, 0.1, 4, 0, **option))


@pytest.mark.parametrize(
    ("mode", "remedy"),
    [(ForwardMode.EXTEND, "breakable"), (ForwardMode.DRAFT_EXTEND_V2, "DISABLE_DRAFT_EXTEND_CUDA_GRAPH")],
)
def test_a_graph_that_is_refused_names_its_remedy(mode, remedy):
    model = Model(DenseBackend, torch.bfloat16, "cpu")
    batch = model.batch([1], [0], [5])
    batch.forward_mode = mode
    with pytest.raises(ValueError, match=remedy):
        model.backend.init_forward_metadata_out_graph(batch, in_capture=True)


def test_another_sglang_is_refused(monkeypatch):
    monkeypatch.setattr("sglang.__version__", "1.1.0")
    with pytest.raises(ValueError, match=r"SGLang 1\.1\.0"):
        _support.require_known_sglang()
