"""The benchmarks' inputs, checks, peers and reports, on shapes small enough for the CPU."""

import json
import math
import sys
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal._bench import cases, ggml
from foveal._bench.arrays import NumpyArrays, TorchArrays
from foveal._bench.machines import Machine
from foveal._bench.peers import PEERS
from foveal._bench.results import Results, Row
from foveal._bench.runner import Runner
from foveal._bench.shapes import Dense, Selection, Source, Sparse
from foveal._bench.workloads import make_workload
from foveal._cli import main

H100, H200 = cases.RECORDED_CARDS
SHAPES = {
    "sparse": Sparse(1, 5, 4, 576, Source(256, 40)),
    "sparse-start": Sparse(1, 7, 4, 576, Source(64, 64), triangular=True),
    "sparse-v32": Sparse(3, 2, 4, 576, Source(128, 40, 64, "v32_fp8")),
    "sparse-v4": Sparse(2, 2, 4, 512, Source(256, 16, 256, "v4_fp8"), Source(128, 24, 64, "v4_fp8")),
    "latent": Dense((2, 2), (200, 70), 4, 1, 576, 512, page=64, latent=True),
    "decode": Dense((1, 1), (48, 48), 8, 2, page=16),
    "decode-unpaged": Dense((1, 1), (48, 48), 8, 2),
    "prefill": Dense((20, 20), (20, 20), 4, 2),
    "prefill-full": Dense((20, 20), (20, 20), 4, 4, 192, 128, causal=False),
    "ragged": Dense((30, 9), (30, 9), 4, 2),
    "mixed": Dense((12, 1, 1), (40, 33, 33), 4, 2, page=16),
    "select": Selection(1, 3, 200, count=16),
    "select-bf16": Selection(1, 3, 200, dtype="bfloat16", count=16),
    "select-paged": Selection(3, 1, 192, page=64, count=16),
}


class Stopwatch(Machine):
    """Runs calls on the CPU, and says that they took the given times in turn."""

    def __init__(self, name, *times):
        self.name, self._times = name, iter(times)

    def arrays(self):
        return TorchArrays("cpu")

    def ceilings(self):
        return {}

    def _prepare(self, call):
        return call, call()

    def _rest(self, until):
        pass

    def _repeat(self, call):
        return [next(self._times)]


@pytest.fixture(params=["numpy", "torch"])
def arrays(request):
    if request.param == "numpy":
        return NumpyArrays()
    pytest.importorskip("torch")
    return TorchArrays("cpu")


def small_case(name, shape):
    return replace(next(case for case in cases.CASES if case.name == name), shape=SHAPES[shape])


@pytest.mark.parametrize("name", SHAPES)
def test_check_passes_the_right_result_and_no_other(name, arrays):
    work = make_workload(SHAPES[name], arrays)
    result = work.call()()
    assert work.check(result).ok
    if isinstance(work.shape, Selection):
        assert not work.check((result + 1) % 192).ok
        result[..., 0] = result[..., 1]
        assert work.check(result).error == math.inf
    else:
        out, lse = result[:2]
        assert not work.check((out, lse + 0.001)).ok
        out[..., :8] = 0
        assert not work.check((out, lse)).ok
        out[-1, ..., 0] = math.nan
        assert work.check((out, lse)).error == math.inf


def test_each_request_lists_distinct_rows_of_its_own(arrays):
    indices = reference.to_numpy(make_workload(SHAPES["sparse-v32"], arrays).args[2])
    assert (indices // 128 == np.arange(3)[:, None, None]).all()
    assert (np.diff(np.sort(indices)) > 0).all()
    assert (np.diff(indices) < 0).any()


def test_work_counts_only_what_is_seen():
    assert Dense((3,), (5,), 2, 1, 8, 4).flops == 2 * (3 + 4 + 5) * 2 * (8 + 4)
    assert Sparse(1, 3, 2, 576, Source(64, 2), triangular=True).flops == 2 * (1 + 2 + 2) * 2 * (576 + 512)
    assert Dense((1,), (10,), 1, 1, 576, 512, latent=True).bytes == 2 * (10 * 576 + 576 + 512)


@pytest.fixture
def peers_played_by_compat(monkeypatch, torch):
    """The compatibility modules have the peers' interfaces, so they show that the arguments are right."""
    from foveal.compat import deep_gemm, flash_attn, flash_mla

    stand_ins = {
        "flash_mla": flash_mla,
        "flash_attn_interface": SimpleNamespace(
            flash_attn_func=flash_attn.flash_attn_func,
            flash_attn_varlen_func=flash_attn.flash_attn_varlen_func,
            flash_attn_with_kvcache=flash_attn.flash_attn_with_kvcache,
            get_scheduler_metadata=lambda *sizes, **options: None,
        ),
        "deep_gemm": SimpleNamespace(**(vars(deep_gemm) | {"get_num_sms": lambda: 132})),
        "flashinfer": SimpleNamespace(
            top_k_ragged_transform=lambda scores, _, ends, count: foveal.top_k(scores, count, lengths=ends)
        ),
    }
    for name, module in stand_ins.items():
        monkeypatch.setitem(sys.modules, name, module)


@pytest.mark.parametrize(
    ("peer", "shape"),
    [
        *(("PyTorch", shape) for shape in ("sparse", "decode-unpaged", "prefill", "select-bf16")),
        ("PyTorch bf16", "prefill"),
        ("PyTorch flash", "prefill"),
        *((cases.MLA, shape) for shape in ("sparse", "sparse-start", "sparse-v32", "sparse-v4", "latent")),
        *((cases.FA3, shape) for shape in ("latent", "decode", "prefill", "ragged", "mixed")),
        (cases.FA3_PAGE_1, "sparse"),
        (cases.INDEXER, "select"),
        (cases.INDEXER, "select-paged"),
    ],
)
def test_peer_does_the_same_job(peer, shape, torch, peers_played_by_compat):
    work = make_workload(SHAPES[shape], TorchArrays("cpu"))
    ours, theirs = work.call()(), next(each for each in PEERS if each.name == peer).calls_for(work)[-1]()
    if isinstance(work.shape, Selection):
        if work.shape.page:
            ours = foveal.select_tokens(*work.args, **work.options, slots=False).flatten(0, 1)
        assert theirs.sort().values.tolist() == ours.tolist()
        return
    theirs = theirs[0] if isinstance(theirs, tuple) else theirs
    if peer.startswith("PyTorch") and shape == "prefill":
        theirs = theirs.transpose(1, 2)
    if peer == cases.MLA:
        theirs = theirs[..., : work.shape.heads, :]
    torch.testing.assert_close(theirs.reshape(ours[0].shape).bfloat16(), ours[0], atol=0.02, rtol=0.02)


@pytest.mark.skipif(ggml.library() is None, reason="llama.cpp is not installed")
@pytest.mark.parametrize("shape", ["sparse", "decode-unpaged", "prefill", "prefill-full"])
def test_ggml_does_the_same_job(shape, torch):
    work = make_workload(SHAPES[shape], TorchArrays("cpu"))
    (call,), ours = ggml.calls(work, torch), work.call()()[0]
    torch.testing.assert_close(call().reshape(ours.shape), ours.float(), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("card", "peer_us"), [(H100, 3667), (H200, 3845), ("NVIDIA H100 PCIe", None)])
def test_recorded_time_stands_in_only_on_the_same_card(card, peer_us, torch):
    row = Runner(Stopwatch(card, 1000), {}, peers=False).measure(small_case(cases.NAMES[0], "sparse"))
    assert (row.failure, row.peer_us, row.peer_recorded) == (None, peer_us, peer_us is not None)
    assert row.ratio == (peer_us and peer_us / 1000)


def test_installed_peer_replaces_its_recorded_time(peers_played_by_compat):
    row = Runner(Stopwatch(H100, 1000, 5000, 6000), {}).measure(small_case(cases.NAMES[0], "sparse"))
    assert row.peers_us == {cases.MLA: 5000, cases.FA3_PAGE_1: 6000}
    assert (row.peer, row.peer_recorded, row.ratio) == (cases.MLA, False, 5)


def test_variants_are_timed_beside_the_plain_call(torch):
    runner = Runner(Stopwatch(H100, 100, 125, 1, 2, 3), {}, cases.COSTS, peers=False, schedules=True)
    row = runner.measure(small_case("gqa-decode/b64-4k", "decode"))
    assert (row.failure, row.batch_invariant_percent) == (None, 25)
    assert row.schedules_us == {"grid": 1, "persistent": 2, "per_head": 3}


def test_wrong_result_gets_no_ratio(monkeypatch, torch):
    right = reference.sparse_attention
    monkeypatch.setattr(reference, "sparse_attention", lambda *a, **k: right(*a, **k, scale=1))
    row = Runner(Stopwatch(H100, 1), {}, peers=False).measure(small_case(cases.NAMES[0], "sparse"))
    assert row.failure.startswith("wrong result")
    assert row.ratio is None


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["prefill/d128-4k"], ["prefill/d128-4k"]),
        (["cpu/sparse"], ["cpu/sparse-h128", "cpu/sparse-h16"]),
        (["*skewed", "gqa*skewed"], ["mla-decode/b64-h16-skewed", "gqa-decode/b64-skewed"]),
        (["cost/host"], ["sparse-decode/v32-b1-h16", "gqa-decode/b1-2k", "cost/host-time"]),
    ],
)
def test_choosing_cases(patterns, names, capsys):
    assert main(["bench", "--list", *patterns]) == 0
    assert capsys.readouterr().out.split() == names


def test_run_goes_on_after_a_case_that_raises(monkeypatch, capsys):
    broken = replace(small_case("cpu/prefill", "prefill"), shape=Dense((4,), (4,), heads=3, kv_heads=2))
    monkeypatch.setattr(cases, "CASES", (broken, small_case("cpu/sparse-h16", "sparse")))
    threads = str(foveal.devices()[0].processors)
    assert main(["bench", "--no-ceilings", "--threads", threads, "--json", "cpu"]) == 1
    first, second = json.loads(capsys.readouterr().out)["cases"]
    assert first["failure"].startswith("ValueError")
    assert second["failure"] is None
    assert second["time_us"] > 0
    assert 0 < second["error"] < 3e-3


def test_earlier_runs_become_tables_and_a_chart(tmp_path, capsys):
    def saved(name, device, machine, *rows):
        (tmp_path / name).write_text(Results({device: machine}, {}, list(rows)).to_json())
        return str(tmp_path / name)

    def row(name, ratio, device="cuda"):
        return Row(name, device, 0.9, 1.2, time_us=10, peer="P", peer_recorded=device == "cuda", ratio=ratio)

    gpu = saved("gpu.json", "cuda", H100, row("a/slow", 0.5), row("a/fast", 8))
    cpu = saved("cpu.json", "cpu", "A CPU", row("cpu/c", 1, "cpu"))
    page, chart = tmp_path / "page.md", tmp_path / "chart.svg"
    page.write_text("before\n<!-- bench summary -->\nstale\n<!-- end -->\nafter\n")
    assert main(["bench", "--load", gpu, cpu, "--update", str(page), "--plot", str(chart)]) == 0

    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert [lines[name].split("  ")[-1] for name in ("a/slow", "a/fast", "cpu/c")] == [
        "below floor",
        "goal",
        "floor",
    ]
    text = page.read_text()
    assert f"| a | {H100} | P\\* | 2 | 2.00 | 0.50 | 8.00 |" in text
    assert (text[:6], text[-6:], "stale" in text) == ("before", "after\n", False)
    slow, fast, _ = (float(bar.get("width")) for bar in ElementTree.parse(chart).findall("{*}rect[@x]"))
    assert fast == pytest.approx(16 * slow, rel=0.01)

    assert main(["bench", "--load", gpu, saved("other.json", "cuda", H200)]) == 2
    assert "was measured on NVIDIA H200" in capsys.readouterr().err
