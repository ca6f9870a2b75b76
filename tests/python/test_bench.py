"""`foveal bench`: its inputs, checks, baselines and reports, on shapes small enough for the CPU."""

import json
import math
from xml.etree import ElementTree

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal._bench import baselines, cases
from foveal._bench.arrays import NumpyArrays, TorchArrays
from foveal._bench.machines import Machine
from foveal._bench.results import Results, Row
from foveal._bench.runner import Runner
from foveal._bench.shapes import Dense, Selection, Source, Sparse
from foveal._bench.workloads import make_workload
from foveal._cli import main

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

    def __init__(self, *times):
        self._times = iter(times)

    def arrays(self):
        return TorchArrays("cpu")

    def ceilings(self):
        return {}

    def prepare(self, call):
        return call, call()

    def _rest(self, until):
        pass

    def repeat(self, call):
        return [next(self._times)]


@pytest.fixture(params=["numpy", "torch"])
def arrays(request):
    if request.param == "numpy":
        return NumpyArrays()
    pytest.importorskip("torch")
    return TorchArrays("cpu")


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


@pytest.mark.parametrize(
    ("on_device", "shape"),
    [
        *((baselines.on_cpu, shape) for shape in ("sparse", "decode-unpaged", "prefill", "select-bf16")),
        *((baselines.on_gpu, shape) for shape in ("sparse", "decode-unpaged", "prefill")),
    ],
)
def test_pytorch_does_the_same_job(on_device, shape, torch):
    work = make_workload(SHAPES[shape], TorchArrays("cpu"))
    ours, calls = work.call()(), on_device(work, torch)
    calls.pop("cuDNN", None)
    assert calls
    for call in calls.values():
        if isinstance(work.shape, Selection):
            assert (call()[..., None] == ours[:, None]).any(-1).float().mean() > 0.9
        else:
            torch.testing.assert_close(call().bfloat16(), ours[0], atol=0.02, rtol=0.02)


def test_ratio_is_to_the_fastest_peer(torch):
    row = Runner(Stopwatch(10, 50, 30), {}).measure("cpu/prefill", SHAPES["prefill"])
    assert (row.failure, row.peer, row.ratio) == (None, "PyTorch bf16", 3)


def test_variants_are_timed_beside_the_plain_call(torch):
    runner = Runner(Stopwatch(100, 125, 1, 2, 3), {}, cases.COSTS, peers=False, schedules=True)
    row = runner.measure("gqa-decode/b64-4k", SHAPES["decode"])
    assert (row.failure, row.batch_invariant_percent) == (None, 25)
    assert row.schedules_us == {"grid": 1, "persistent": 2, "per_head": 3}


def test_wrong_result_gets_no_ratio(monkeypatch, torch):
    right = reference.sparse_attention
    monkeypatch.setattr(reference, "sparse_attention", lambda *a, **k: right(*a, **k, scale=1))
    row = Runner(Stopwatch(1, 1, 1), {}).measure("cpu/sparse-h16", SHAPES["sparse"])
    assert row.failure.startswith("wrong result")
    assert row.peer_us and row.ratio is None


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
    broken = Dense((4,), (4,), heads=3, kv_heads=2)
    monkeypatch.setattr(cases, "CASES", {"cpu/prefill": broken, "cpu/sparse-h16": SHAPES["sparse"]})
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
        return Row(name, device, time_us=10, peer="P <b>", ratio=ratio)

    gpu = saved("gpu.json", "cuda", "A card", row("a/slow", 0.5), row("a/fast", 8))
    cpu, chart = saved("cpu.json", "cpu", "A CPU", row("cpu/c", 1, "cpu")), tmp_path / "chart.svg"
    assert main(["bench", "--load", gpu, cpu, "--plot", str(chart)]) == 0
    lines = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines() if line}
    assert lines["a"][-4:] == ["2", "2.00", "0.50", "8.00"]

    picture = ElementTree.parse(chart)
    dots = {dot.findtext("{*}title"): dot for dot in picture.findall("{*}circle")}
    ticks = {text.text: text.get("x") for text in picture.findall("{*}text[@text-anchor='middle']")}
    for title, tick, meaning in [
        ("a/slow, against P <b>: 0.50", "0.5", "behind"),
        ("a/fast, against P <b>: 8.00", "8", "ahead"),
        ("cpu/c, against P <b>: 1.00", "1", "within 3%"),
    ]:
        assert (dots[title].get("cx"), dots[title].get("fill")) == (ticks[tick], dots[meaning].get("fill"))

    assert main(["bench", "--load", gpu, saved("other.json", "cuda", "Another")]) == 2
    assert "was measured on Another" in capsys.readouterr().err


def test_a_run_from_the_first_release_loads(tmp_path):
    row = {"name": "a/b", "device": "cuda", "floor": 0.9, "goal": None, "peer": "FA3", "peer_recorded": True}
    (path := tmp_path / "run.json").write_text(
        json.dumps({"machines": {"cuda": "A card"}, "ceilings": {}, "cases": [row | {"ratio": 1.5}]})
    )
    (results := Results()).load(path)
    assert results.rows == [Row("a/b", "cuda", peer="FA3, from an earlier run", ratio=1.5)]
