"""`python -m bench`, apart from vLLM's kernels: its inputs, its judgement and its pages."""

import json
from dataclasses import asdict
from functools import partial
from xml.etree import ElementTree

import pytest

pytest.importorskip("torch")

import torch

import foveal
from bench import cases, ggml, inputs, measuring, results
from bench.commands import main
from bench.contest import Contest
from bench.results import Row
from bench.workloads import dense, selection, sparse
from foveal._bench.arrays import TorchArrays
from foveal._bench.shapes import Dense, Source, Sparse
from foveal._bench.workloads import make_workload


def test_a_table_deals_out_every_page_once():
    table, pages = inputs.page_table([40, 1, 17], 16, capacity=160)
    assert (table.shape, pages) == ((3, 10), 6)
    assert sorted([*table[0, :3], table[1, 0], *table[2, :2]]) == list(range(6))


@pytest.mark.parametrize(
    ("kind", "least", "most"), [("random", 0, 0.1), ("loose", 0.4, 0.6), ("near", 0.7, 0.85)]
)
def test_neighbours_share_their_lists_as_the_manual_says(kind, least, most):
    torch.manual_seed(0)
    lists = inputs.lists(kind, 2, 32768, 2048)
    assert (lists.sort().values.diff() > 0).all()
    assert least < 1 - measuring.difference(lists[:1], lists[1:]) < most


@pytest.mark.parametrize(
    ("make", "flops"),
    [
        (partial(dense.paged, [3, 1], [5, 40], 4, 2, 64, sink=True), 2 * (3 + 4 + 5 + 40) * 4 * 128),
        (partial(dense.mla_decode, [70, 9], 2), 2 * 79 * 2 * 1088),
        (partial(dense.prefill, [3, 3], 2, 1, 16, causal=False), 2 * 18 * 2 * 32),
        (partial(sparse.sparse_prefill, 2, 64, 3, top_k=8, lists="start"), 2 * 6 * 2 * 1088),
        (partial(sparse.sparse_decode, 1, 2, extra=64), 2 * (128 + 64) * 2 * 1024),
        (partial(selection.select_decode, [100, 30], 2, 4), 2 * (100 + 99 + 30 + 29) * 4 * 128),
    ],
)
def test_workloads_run_and_count_their_work(make, flops):
    contest = make()
    assert contest.ours()().isfinite().all()
    assert contest.flops == flops


@pytest.mark.skipif(ggml.library() is None, reason="llama.cpp is not installed")
@pytest.mark.parametrize(
    "shape", [Sparse(1, 5, 4, 576, Source(256, 40)), Dense((1, 1), (48, 48), 8, 2), Dense((20,), (20,), 4, 2)]
)
def test_ggml_does_the_same_job(shape):
    work = make_workload(shape, TorchArrays("cpu"))
    theirs, ours = ggml.calls(work, torch)["ggml"](), work.call()()[0]
    assert measuring.difference(ours, theirs) < 0.01


def giving(value):
    return lambda: lambda: torch.full((4,), value)


def refusing():
    raise RuntimeError("not this size")


def test_a_run_judges_results_and_goes_on(monkeypatch, tmp_path, capsys):
    peers = {
        "right": {"a": giving(1.0), "b": refusing},
        "wrong": {"a": giving(1.1)},
        "nan": {"a": giving(torch.nan)},
    }
    for name in peers:
        monkeypatch.setitem(
            cases.CASES, f"cpu/x-{name}", cases.Case(1, None, partial(Contest, giving(1.0), peers[name]))
        )
    path = tmp_path / "run.jsonl"
    command = ["measure", str(path), "cpu/x", "--threads", str(foveal.devices()[0].processors)]
    assert main(command) == 1
    assert "FAILED cpu/x-wrong: the result differs by 1.0e-01 from that of a" in capsys.readouterr().out
    right, wrong, nan = results.read([path])
    assert right.ratio == right.peers_us["a"] / right.time_us
    assert (right.refusals, wrong.ratio, nan.ratio) == ({"b": "RuntimeError: not this size"}, None, None)

    peers["wrong"]["a"] = peers["nan"]["a"] = giving(1.0)
    assert main(command) == 0
    assert len(path.read_text().splitlines()) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("measure run.jsonl nonsense", "no case matches 'nonsense'"),
        ("measure sweep", "ends in .jsonl"),
        ("report missing.jsonl", "missing.jsonl"),
        ("publish missing.jsonl --chart a.png", "must end in .svg"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


ROWS = [
    Row("a/slow", "A <b>|", time_us=10, peers_us={"P": 5, "Q": 7}),
    Row("a/fast", "A <b>|", time_us=10, peers_us={"P": 80}),
]
BLOCK = b"<!-- bench summary -->\nStale.\n<!-- end -->\n"


def publish(folder, *pages, rows=ROWS):
    (run := folder / "run.jsonl").write_text("".join(json.dumps(asdict(row)) + "\n" for row in rows))
    paths = [folder / f"{number}.md" for number in range(len(pages))]
    for path, page in zip(paths, pages, strict=True):
        path.write_bytes(page)
    status = main(["publish", str(run), "--chart", str(folder / "chart.svg"), "--pages", *map(str, paths)])
    return status, *(path.read_bytes() for path in paths)


def test_publishing_changes_only_the_tables_that_the_run_is_about(tmp_path):
    prose = b"Caf\xe9, and `<!-- end -->` in passing.\r\n<!-- bench cpu -->\r\nKept.\r\n<!-- end -->\r\n"
    status, page = publish(tmp_path, prose + BLOCK.replace(b"\n", b"\r\n") + prose)
    assert status == 0 and page.startswith(prose) and page.endswith(prose) and b"Stale" not in page
    assert b"| a | 2 | 1 | 2.00 | 8.00 | 0.50 | slow |" in page
    assert rb"Measured on A \<b>\|." in page and page.count(b"\n") == page.count(b"\r\n")
    titles = [title.text for title in ElementTree.parse(tmp_path / "chart.svg").findall(".//{*}title")]
    assert titles[-2:] == ["a/slow: 0.50", "a/fast: 8.00"]


@pytest.mark.parametrize(
    ("page", "message"),
    [
        (b"<!-- bench cases -->\nProse.\n" + BLOCK, "line 1: the block 'cases' has no"),
        (BLOCK + b"<!-- bench cases -->\nProse.\n", "line 4: the block 'cases' has no"),
        (BLOCK + b"<!-- end -->", "closes no block"),
        (BLOCK.replace(b"summary", b"sumary") + BLOCK, "no table 'sumary'"),
    ],
)
def test_a_bad_page_leaves_every_page_as_it_was(page, message, capsys, tmp_path):
    assert publish(tmp_path, BLOCK, page) == (2, BLOCK, page)
    assert message in capsys.readouterr().err


def test_a_table_is_from_one_card(capsys, tmp_path):
    assert publish(tmp_path, BLOCK, rows=[*ROWS, Row("b/c", "Another")]) == (2, BLOCK)
    assert "would mix times" in capsys.readouterr().err
