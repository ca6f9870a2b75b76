"""`foveal.distributed` on Gloo ranks of this machine, against one process with the whole cache.

Each rank runs this file as a script.
"""

import datetime
import faulthandler
import itertools
import os
import subprocess
import sys

import pytest

import foveal

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")
distributed = pytest.importorskip("foveal.distributed")

QUERIES, KEYS, PAGE = 6, [50, 23, 4], 4
# Where each request's keys are cut. Of three ranks, the second has no keys at all.
CUTS = {2: [[31], [23], [0]], 3: [[47, 47], [1, 1], [2, 2]]}


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class Shard:
    """One rank's keys, or without `rank` all keys, in a layout."""

    def __init__(self, layout, ranks, rank=None):
        bounds = [[0, *cuts, keys] for cuts, keys in zip(CUTS[ranks], KEYS, strict=True)]
        self.runs = [
            slice(own[0], own[-1]) if rank is None else slice(own[rank], own[rank + 1]) for own in bounds
        ]
        self.layout = layout
        lengths = [run.stop - run.start for run in self.runs]
        self.pages = -(-max(lengths) // PAGE)
        self.options = {"seqlens_k": ints(lengths)}
        if layout == "ragged":
            self.options = {"cu_seqlens_k": ints([0, *itertools.accumulate(lengths)])}
        elif layout == "paged":
            self.options["page_table"] = torch.arange(3 * self.pages).flip(0).view(3, self.pages)

    def of(self, cache):
        parts = [rows[run] for rows, run in zip(cache, self.runs, strict=True)]
        if self.layout == "ragged":
            return torch.cat(parts)
        padded = torch.full((3, self.pages * PAGE, *cache.shape[2:]), torch.nan)
        for row, part in zip(padded, parts, strict=True):
            row[: len(part)] = part
        return (
            padded if self.layout == "padded" else padded.view(3 * self.pages, PAGE, *cache.shape[2:]).flip(0)
        )


def queries_in(layout, *tensors):
    if layout == "padded":
        return tensors, {}
    return [x.flatten(0, 1) for x in tensors], {"cu_seqlens_q": ints([1, 10, 11, 17])}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def check_dense(shard, whole):
    (q,), ragged = queries_in(shard.layout, torch.randn(3, QUERIES, 4, 16))
    k, v = torch.randn(2, 3, max(KEYS), 2, 16)
    sink, slopes = torch.randn(4), torch.rand(4)
    for options in [
        {},
        {"causal": True, "sink": sink},
        {"causal": True, "window": (9, 0), "alibi_slopes": slopes, "softcap": 3.0, "sink": sink},
        {"window": (4, 7), "alibi_slopes": slopes, "q_offset": ints([28, 0, -3])},
        {"causal": True, "q_offset": 0},
        {
            "causal": True,
            "seqlens_q": ints([4, 0, 2]),
            "key_ranges": torch.randint(-5, 55, (*q.shape[:-2], 2)),
        },
        {"mask": torch.rand(*q.shape[:-2], 1, 25) < 0.5},
        {"mask": torch.randn(*q.shape[:-1], 50)},
    ]:
        actual = distributed.attention(q, shard.of(k), shard.of(v), **shard.options, **ragged, **options)
        assert_close(
            actual, foveal.attention(q, whole.of(k), whole.of(v), **whole.options, **ragged, **options)
        )
    with pytest.raises(ValueError, match="dropout"):
        distributed.attention(q, shard.of(k), shard.of(v), **shard.options, **ragged, dropout=0.1)
    with pytest.raises(ValueError, match="heads_first"):
        distributed.attention(q, shard.of(k), shard.of(v), **shard.options, **ragged, heads_first=True)


def check_sparse(shard, whole):
    # Small whole numbers give exact scores and many ties. One token's scores are all NaN.
    index_q, weights = (
        torch.randint(-1, 2, (3, QUERIES, 2, 16)).float(),
        torch.randint(-1, 2, (3, QUERIES, 2)).float(),
    )
    weights[0, 2] = torch.nan
    per_query = torch.randn(3, QUERIES, 4, 32), index_q, weights, torch.randint(0, 51, (3, QUERIES))
    (q, index_q, weights, lengths), ragged = queries_in(shard.layout, *per_query)
    index_k, kv, sink = (
        torch.randint(-1, 2, (3, max(KEYS), 16)).float(),
        torch.randn(3, max(KEYS), 32),
        torch.randn(4),
    )

    for count, options in [(8, ragged), (40, ragged), (1, ragged | {"lengths": lengths.clamp(max=4)})]:
        own = (index_q, shard.of(index_k), weights, count)
        every = (index_q, whole.of(index_k), weights, count)
        shares = [None] * dist.get_world_size()
        dist.all_gather_object(
            shares, distributed.select_tokens(*own, **shard.options, **options, slots=False)
        )
        expected = foveal.select_tokens(*every, **whole.options, **options, slots=False)
        for joined, right in zip(torch.cat(shares, -1).flatten(0, -2), expected.flatten(0, -2), strict=True):
            assert joined[joined >= 0].tolist() == right[right >= 0].tolist()

        slots = distributed.select_tokens(*own, **shard.options, **options)
        actual = distributed.sparse_attention(q, shard.of(kv), slots, sink=sink)
        slots = foveal.select_tokens(*every, **whole.options, **options)
        assert_close(actual, foveal.sparse_attention(q, whole.of(kv), slots, sink=sink))


def check_errors(rank, ranks):
    """One rank's mistake raises on all, and the calls after it are paired rightly."""
    q, lists, weights = torch.zeros(1, 1, 1, 8), ints([[[0, 1]]]), torch.ones(1, 1, 1)
    kv = torch.ones(1, 2, 1, 8)

    def sparse(value=1, q=q, **options):
        return distributed.sparse_attention(q, kv * value, lists.expand(1, q.shape[1], 2), **options)[0]

    def dense(value=1, **options):
        return distributed.attention(q, kv, kv * value, **options)[0]

    def select(**options):
        return distributed.select_tokens(q, kv[:, :, 0], weights, **{"count": 2} | options)

    for call, mistake, error, cause in [
        (sparse, {"lengths": ints([[3]])}, ValueError, "lengths: got length 3"),
        (sparse, {"sink": torch.zeros(5)}, ValueError, "sink"),
        (sparse, {"q": torch.zeros(1, 2, 1, 8)}, ValueError, "the same calls and shapes"),
        (dense, {"seqlens_k": ints([1, 1])}, ValueError, "lengths have shape"),
        (dense, {"seqlens_k": ints([9])}, ValueError, "seqlens_k"),
        (dense, {"out": torch.zeros(1, 1, 1, 8).int()}, TypeError, "out"),
        (select, {"count": 3}, ValueError, "the same calls and shapes"),
        (select, {"k_scale": "1"}, TypeError, "k_scale"),
        (select, {"starts": ints([[0]])}, TypeError, "starts"),
    ]:
        with pytest.raises(error, match=cause):
            call(**mistake if rank == ranks - 1 else {})
        assert_close([sparse(100), dense(7)], [q + 100, q + 7])


def run_rank(rank, ranks, store):
    faulthandler.dump_traceback_later(150)
    limit = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", limit, ranks, rank)
    torch.manual_seed(0)
    distributed._SCORES_AT_ONCE = 200  # So that the queries are scored in several parts.
    for layout, check in itertools.product(("padded", "ragged", "paged"), (check_dense, check_sparse)):
        check(Shard(layout, ranks, rank), Shard(layout, ranks))
    check_errors(rank, ranks)
    dist.barrier()
    os._exit(0)  # Tearing Gloo down is no part of the test, and can hang on a busy machine.


@pytest.mark.parametrize("ranks", CUTS)
def test_ranks_match_one_process(ranks, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, str(rank), str(ranks), tmp_path / "store"], env=environment
        )
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(200) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


@pytest.mark.gpu
@pytest.mark.timeout(120, method="thread")
def test_one_nccl_rank_eagerly_and_in_a_graph(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    q, k, v = torch.randn(3, 2, 9, 2, 64, dtype=torch.float16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    try:
        with pytest.raises(ValueError, match="sink"):
            distributed.attention(q, k, v, sink=torch.zeros(5, device="cuda"))
        assert_close(distributed.attention(q, k, v, causal=True), foveal.attention(q, k, v, causal=True))
        with torch.cuda.graph(graph):
            result = distributed.attention(q, k, v, causal=True)
        v.neg_()
        graph.replay()
        assert_close(result, foveal.attention(q, k, v, causal=True))
    finally:
        graph.reset()
        dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
