"""vLLM's attention layer on batches that are made by hand: what tiny models on the CPU don't reach."""

import pytest
import tiny_models
import torch
from cpu_engine import DEFAULTS
from vllm import EngineArgs
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata

import foveal
from foveal.integrations.vllm._dense import DenseBackend

HEADS, KV_HEADS, SIZE, PAGE, PAGES_EACH = 4, 2, 32, 16, 8


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    monkeypatch.setattr("foveal.integrations.vllm._step.max_decode_query_len", lambda config: 4)
    tiny_models.save("llama", tmp_path)
    config = EngineArgs(str(tmp_path), **DEFAULTS).create_engine_config()
    with set_current_vllm_config(config):
        yield config


class Bench:
    """A layer, its builder, and a cache in which each of six requests has 128 keys."""

    def __init__(self, config, value_size=SIZE, **options):
        torch.manual_seed(0)
        self.config, self.value_size = config, value_size
        options |= {
            "attn_backend": DenseBackend,
            "cache_config": config.cache_config,
            "head_size_v": value_size,
        }
        self.layer = Attention(HEADS, SIZE, 0.3, KV_HEADS, prefix="layer", **options)
        self.layer.process_weights_after_loading()
        self.table = torch.randperm(6 * PAGES_EACH).view(6, -1).int()
        self.slots = (self.table[..., None].long() * PAGE + torch.arange(PAGE)).flatten(1)
        self.q, self.k = torch.randn(6, 128, HEADS, SIZE), torch.randn(6, 128, KV_HEADS, SIZE)
        self.v = torch.randn(6, 128, KV_HEADS, value_size)
        shape = 6 * PAGES_EACH, KV_HEADS, PAGE, SIZE + value_size
        self.layer.kv_cache = torch.zeros(shape, dtype=self.layer.kv_cache_torch_dtype)
        self.builder = DenseBackend.get_builder_cls()(None, ["layer"], config, "cpu")

    def build(self, queries, lengths, tokens=None, causal=True, images=None):
        layer = self.layer
        layer.impl.do_kv_cache_update(
            layer, self.k.flatten(0, 1), self.v.flatten(0, 1), layer.kv_cache, self.slots.flatten()
        )
        offsets = torch.tensor([0, *queries]).cumsum(0).int()
        self.common = CommonAttentionMetadata(
            query_start_loc=offsets.clone(),
            query_start_loc_cpu=offsets,
            seq_lens=torch.tensor(lengths).int(),
            seq_lens_cpu_upper_bound=torch.tensor(lengths).int(),
            num_reqs=len(queries),
            num_actual_tokens=tokens or sum(queries),
            max_query_len=max(queries),
            max_seq_len=max(lengths),
            block_table_tensor=self.table[: len(queries)],
            slot_mapping=None,
            causal=causal,
            mm_req_doc_ranges=images,
        )
        return self.builder.build(0, self.common)

    def spans(self):
        counts, lengths = self.common.query_start_loc.diff().tolist(), self.common.seq_lens.tolist()
        return [
            (r, slice(end - count, end))
            for r, (count, end) in enumerate(zip(counts, lengths, strict=True))
            if count
        ]

    def run(self, metadata):
        rows = torch.cat([self.q[request, span] for request, span in self.spans()])
        q = torch.cat((rows, torch.zeros(metadata.num_actual_tokens - len(rows), HEADS, SIZE)))
        with set_forward_context({"layer": metadata}, self.config, slot_mapping={}):
            return self.layer(q.flatten(1), None, None)[: len(rows)].view(-1, HEADS, self.value_size)

    def check(self, metadata, tolerance=1e-5, sees=None, **options):
        """`sees(request, positions, keys)` takes the place of causality."""

        def mask(request, span):
            keys = torch.arange(span.stop)
            return sees and sees(request, keys[span, None], keys)[None, :, None]

        options = {"causal": sees is None, "scale": 0.3} | options
        expected = [
            foveal.reference.attention(
                self.q[r, None, span],
                self.k[r, None, : span.stop],
                self.v[r, None, : span.stop],
                mask=mask(r, span),
                **options,
            )[0][0]
            for r, span in self.spans()
        ]
        expected = torch.cat([torch.as_tensor(each) for each in expected])
        assert (self.run(metadata) - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("queries", "lengths", "tokens", "parts"),
    [
        ([3, 3, 3], [40, 3, 128], None, [3]),
        ([3, 3, 0, 0], [40, 90, 0, 0], 12, [3]),
        ([3, 3, 1, 2, 30], [40, 90, 7, 2, 100], None, [3, None]),
        ([2, 4, 3], [40, 90, 7], None, [2, None]),
        ([30, 1], [30, 90], None, [None]),
    ],
    ids=["speculative", "padded-for-a-graph", "mixed", "uneven-with-an-even-mean", "prompt-first"],
)
def test_speculative_tokens_and_sinks(config, queries, lengths, tokens, parts):
    sinks = torch.tensor([0.5, 2, 4, -1], dtype=torch.bfloat16)
    bench = Bench(config, sinks=sinks)
    metadata = bench.build(queries, lengths, tokens)
    assert [part.queries for part in metadata.step.parts] == parts
    bench.check(metadata, sink=sinks.float())


def test_a_graph_for_any_batch_does_not_assume_its_first(config):
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    bench = Bench(config)
    metadata = bench.build([2, 2, 2], [2, 2, 2])
    bench.common.query_start_loc.copy_(torch.tensor([0, 1, 5, 5]))
    bench.common.seq_lens.copy_(torch.tensor([70, 9, 0]))
    bench.check(metadata)


def test_a_kept_plan_serves_later_lengths(config):
    bench = Bench(config, per_layer_sliding_window=20)
    first = bench.build([1, 1], [60, 18]).step.parts[0].plans
    later = bench.build([1, 1], [75, 33])
    assert later.step.parts[0].plans == first != {}
    bench.check(later, window=(19, 0))


def test_a_drafter_that_is_not_causal(config):
    bench = Bench(config, per_layer_sliding_window=3)
    bench.check(bench.build([4, 4], [60, 18], causal=False), causal=False, window=(2, 2))


@pytest.mark.parametrize(("window", "clamps"), [(None, False), (6, False), (6, True)])
def test_an_image_sees_all_of_itself(config, window, clamps):
    bench = Bench(config, per_layer_sliding_window=window, mm_prefix_clamp_sliding_window=clamps)
    bench.layer.use_mm_prefix = True
    images = {0: [(3, 20)], 1: [(2, 11), (15, 34), (36, 38)], 2: [(0, 8)]}

    def sees(request, position, key):
        is_near = key > position - (window or 999)
        allowed = (key <= position) & is_near
        for first, last in images[request]:
            same_image = (first <= position) & (position <= last) & (first <= key) & (key <= last)
            allowed |= same_image & is_near if clamps else same_image
        return allowed

    bench.check(bench.build([1, 20, 12], [60, 40, 12], images=images), sees=sees)
    assert [part.queries for part in bench.build([1, 1], [61, 41], images={0: images[0]}).step.parts] == [1]


@pytest.mark.parametrize("window", [None, 3])
def test_causality_by_request(config, window):
    bench, flags = Bench(config, per_layer_sliding_window=window), torch.tensor([True, False, True])

    def sees(request, position, key):
        return ((key - position).abs() < (window or 999)) & ((key <= position) | ~flags[request])

    bench.check(bench.build([4, 4, 9], [60, 18, 9], causal=flags), sees=sees)


def test_values_of_another_size(config):
    bench = Bench(config, value_size=16)
    bench.check(bench.build([1, 9], [60, 18]))


def test_an_fp8_cache_with_a_scale_for_each_head(config):
    config.cache_config.cache_dtype = "fp8"
    bench = Bench(config)
    bench.v *= torch.tensor([1e4, 1e-4])[:, None]
    bench.layer._k_scale, bench.layer._v_scale = torch.tensor([0.02, 0.5]), torch.tensor([1e2, 1e-6])
    bench.check(bench.build([1, 9], [60, 18]), tolerance=0.1)


def test_a_requests_bits_do_not_depend_on_its_batch(config, monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    bench = Bench(config)
    alone = bench.run(bench.build([1], [128]))[0]
    among_others = bench.build([1, 1, 40], [128, 5, 90])
    assert len(among_others.step.parts) == 1 and torch.equal(bench.run(among_others)[0], alone)
