"""The `foveal` command."""

import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support import info_of

import foveal
from foveal import reference
from foveal._bench.arrays import NumpyArrays
from foveal._bench.workloads import make_workload
from foveal._cli import main
from foveal._cli.checks import SHAPES, check
from foveal._cli.info import is_native, runs_on
from foveal._cli.placement import placed

pytestmark = pytest.mark.timeout(300)

# A None in sys.modules makes the import fail.
WITHOUT_TORCH = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('foveal', {}, '__main__')"


def run_without_torch(*arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_demo_tells_the_kernel_the_speed_and_the_error():
    output = run_without_torch("demo")
    assert re.search(r"kernel +(\S+)", output)[1] in {kernel.name for kernel in foveal.kernels()}
    assert float(re.search(r"speed +([\d.]+) ms", output)[1]) > 0
    assert 0 < float(re.search(r"L2 error (\S+)", output)[1]) <= 3e-3


def test_selftest_reaches_every_kernel():
    output = run_without_torch("selftest")
    assert output.splitlines()[-1].startswith("PASSED")
    narrowed = {"FOVEAL_KERNELS", "FOVEAL_MAX_SHARED_KB"} & set(os.environ)
    assert narrowed or "unused" not in output


def test_selftests_cases_reach_every_kernel_of_a_gpu(gpu, monkeypatch):
    monkeypatch.delenv("FOVEAL_MAX_SHARED_KB", raising=False)
    device, reached = info_of(gpu), set()
    for choice in ("auto", "portable"):
        monkeypatch.setenv("FOVEAL_KERNELS", choice)
        reached |= {placed(make_workload(shape, NumpyArrays()), device).kernel() for shape in SHAPES.values()}
    architecture = int(device.architecture.removeprefix("sm_"))
    kernels = [kernel for kernel in foveal.kernels() if runs_on(kernel, architecture)]
    assert reached == {kernel.name for kernel in kernels if not is_native(kernel)}


@pytest.mark.parametrize("case", [name for name in SHAPES if name.endswith("in FP8")])
def test_selftests_fp8_cases_pass(gpu, case):
    outcome = check(case, make_workload(SHAPES[case], NumpyArrays()), info_of(gpu))
    assert outcome.ok, outcome.line()


def test_selftest_fails_when_results_differ(monkeypatch, capsys):
    right = reference.sparse_attention
    monkeypatch.setattr(reference, "sparse_attention", lambda *a, **k: right(*a, **k, scale=1))
    before = dict(os.environ)
    assert main(["selftest"]) == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith("FAILED")
    assert dict(os.environ) == before


def test_bench_runs_without_torch():
    (row,) = json.loads(run_without_torch("bench", "cpu/sparse-h16", "--json"))["cases"]
    assert (row["name"], row["failure"], row["peer"]) == ("cpu/sparse-h16", None, None)
    assert row["tflops"] * row["time_us"] * 1e6 == pytest.approx(2 * 32 * 16 * 2048 * (576 + 512))


def test_info(capsys):
    assert main(["info", "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert info["cuda_architectures"] == foveal.cuda_architectures()
    assert all(re.fullmatch(r"(sm|compute)_\d+[af]?", name) for name in info["cuda_architectures"])
    assert "cpu" in [device["kind"] for device in info["devices"]]

    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert info["kernels"]
    assert all(entry["name"] in text for entry in info["kernels"] + info["devices"])


@pytest.mark.parametrize("schedule", ["grid", "persistent", "per_head"])
def test_plan_draws_every_key_once(schedule, tmp_path):
    path = tmp_path / "plan.svg"
    batch = ["--keys", "9000,2x100", "--heads", 4, "--kv-heads", 2]
    output = run_without_torch("plan", *batch, "--threads", 6, "--schedule", schedule, "-o", path)
    assert f"the {schedule} schedule" in output
    drawn = [0, 0, 0]
    for tooltip in ElementTree.parse(path).findall(".//{*}title"):
        request, *_, begin, end = map(int, re.findall(r"\d+", tooltip.text))
        drawn[request] += end - begin
    assert drawn == [2 * 9000, 2 * 100, 2 * 100]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench nonsense", "no case matches 'nonsense'"),
        ("bench cpu --plot chart.png", "must end in .svg"),
        ("bench --load missing.json", "missing.json"),
        ("plan indexer/prefill-32k", "is not a dense case"),
        ("plan --keys 5,6,7 --queries 1,2", "--queries gives 2 requests, and --keys 3"),
        ("plan --keys 5 --heads 3 --kv-heads 2", "heads"),
        ("plan --keys 1000 --heads 1000000000000000", "allocate"),
        ("plan --keys 2000000000", "--keys needs a page table"),
        ("plan --queries 2000000000", "--queries and --heads"),
        ("plan --latent --kv-heads 8", "--kv-heads does not go with --latent"),
        ("plan --latent --head-size 64", "--head-size does not go with --latent"),
        ("plan prefill/ragged --heads 8", "--heads does not go with a case"),
        ("bench --load run.json --threads 4", "--threads does not go with --load"),
        ("bench --list --plot", "--plot does not go with --list"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("3000000000", "at most 2147483647"),
        ("1000000000x1", "at most 65536 requests"),
        ("1,024", "not thousands"),
        ("8k", "lengths like"),
    ],
)
def test_bad_lengths_are_named(keys, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "--keys", keys])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("keys", ["8192, 64x4096", " 8192 ,64 X 4096, ", "8192,64*4096", "50000000,64x9"])
def test_lengths_as_people_type_them(keys, capsys, tmp_path):
    assert (
        main(["plan", "--keys", keys, "--latent", "--kv-heads", "1", "-o", str(tmp_path / "plan.svg")]) == 0
    )
    assert "65 requests" in capsys.readouterr().out


ROW = {"name": "cpu/prefill", "device": "cpu", "ratio": 2.0, "peer": "A <b>|"}
RUN = {"machines": {"cpu": "Some CPU"}, "ceilings": {"cpu": {"read_gbps": 9}}, "cases": [ROW]}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (None, "the file is null"),
        ({"machines": {}, "cases": []}, "ceilings is missing"),
        (RUN | {"machines": {}}, "machines.cpu is missing"),
        (RUN | {"ceilings": {"cpu": None}}, "ceilings.cpu is null"),
        (RUN | {"cases": [ROW | {"name": None}]}, "cases[0].name is null"),
        (RUN | {"cases": [ROW | {"ratio": "2"}]}, 'cases[0].ratio is "2"'),
        (RUN | {"cases": [ROW | {"time_us": float("nan")}]}, "cases[0].time_us is NaN"),
        (RUN | {"cases": [ROW | {"schedules_us": {"grid": None}}]}, "schedules_us.grid is null"),
        (RUN | {"cases": [{"name": "cpu/prefill"}]}, "cases[0].device is missing"),
    ],
)
def test_a_damaged_run_is_named(document, message, capsys, tmp_path):
    (run := tmp_path / "run.json").write_text(json.dumps(document))
    assert main(["bench", "--load", str(run)]) == 2
    assert message in capsys.readouterr().err


def test_a_run_may_have_a_byte_order_mark(tmp_path, capsys):
    (run := tmp_path / "run.json").write_text(json.dumps(RUN), encoding="utf-8-sig")
    assert main(["bench", "--load", str(run)]) == 0
    assert "Some CPU" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["bench", "plan"])
def test_too_many_threads(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--threads", "100000"])
    assert "--threads: expected at most 1024" in capsys.readouterr().err
