"""The Blackwell kernels: the safe default, the probes, many schedules, and faults planted in them.

The sparse, latent and indexer tests run on them too.
"""

import re

import numpy as np
import pytest
from support import (
    BF16,
    FP16,
    assert_close,
    assert_exactly,
    assert_same_bits,
    check,
    dense_case,
    expected_of,
    index_case,
    info_of,
    model,
    normal,
    operation_of,
    put,
    run,
    sparse_case,
)

import foveal
from foveal import _core, reference
from foveal._cli import main, native_trial

pytestmark = pytest.mark.on_blackwell(only=True)
alone_and_in_pairs = pytest.mark.parametrize("heads", [40, 128])

# Warps of the latent kernel.
SOFTMAX, SCORES, VALUES = 1, 12, 13


@pytest.fixture
def blackwell(gpu, monkeypatch):
    if not (info_of(gpu).architecture in ("sm_100", "sm_103") and _core.native_probes()):
        pytest.skip("needs the kernels for sm_100f, and such a card")
    monkeypatch.setenv("FOVEAL_KERNELS", "native")
    return gpu


@pytest.fixture
def modelled(blackwell):
    if blackwell != model.BLACKWELL:
        pytest.skip("needs the host model")
    return blackwell


def kernel_of(device, case):
    return foveal.kernel_name(operation_of(case), **put(case, device))


def latent_case(**changes):
    return dense_case(**{"latent": True, "dim": 576, "kv_heads": 1, "causal": True} | changes)


def test_only_native_chooses_them(blackwell, monkeypatch):
    cases = [
        sparse_case(heads=128),
        sparse_case(heads=8, kv_format="v41_fp4", scale=-1.0, value_dim=75, with_sink=True, dtype=FP16),
        sparse_case(dim=512, extra_count=9, extra_kv_format="v4_fp8", batch_invariant=True),
        latent_case(softcap=2.0, window=(9, 0), matrix="bias", ranges="any"),
    ]
    assert {kernel_of(blackwell, case) for case in cases} == {"sm100/latent"}
    for choice in ("", "auto", "portable"):
        monkeypatch.setenv("FOVEAL_KERNELS", choice)
        assert {kernel_of(blackwell, case) for case in cases} == {"sm80/attention"}
    monkeypatch.setenv("FOVEAL_KERNELS", "Native")
    with pytest.raises(ValueError, match="expected auto, portable or native"):
        kernel_of(blackwell, cases[0])


def test_only_native_chooses_the_indexer(blackwell, monkeypatch):
    case = put(index_case(kind="index_fp8"), blackwell)
    assert foveal.kernel_name(foveal.index_scores, **case) == "sm100/indexer"
    monkeypatch.delenv("FOVEAL_KERNELS")
    assert foveal.kernel_name(foveal.index_scores, **case) == "sm80/indexer"


def test_every_probe_passes_and_tells_what_each_warp_reads(blackwell):
    card = info_of(blackwell).index
    findings = {name: _core.run_native_probe(card, n) for n, name in enumerate(_core.native_probes())}
    assert {name: seen for name, (passed, seen) in findings.items() if not passed} == {}
    _, seen = findings["where the sums of a pair's 128 rows lie"]
    assert seen.splitlines()[6] == "block 1, warp 2: lanes 0-31 read rows 64-95, columns 64-127"


def test_the_probes_notice_another_layout(modelled):
    with model.planted("operand bit", warp=0, bit=6):
        findings = [_core.run_native_probe(info_of(modelled).index, n) for n in range(10)]
    assert not any(passed for passed, _ in findings)
    assert "lanes 0-31 read rows" in findings[0][1]


@pytest.mark.timeout(300)
def test_the_trial_passes_and_advises(blackwell):
    outcomes = native_trial.run(info_of(blackwell))
    native = {kernel.name for kernel in foveal.kernels() if kernel.name.startswith("sm100/")}
    assert {outcome.kernel for outcome in outcomes} == {"probe", *native}
    report = native_trial.report(info_of(blackwell), outcomes)
    assert "you may set FOVEAL_KERNELS=native" in report
    assert "block 0, warp 3: lanes 0-31 read rows 96-127, columns 0-63" in report


@pytest.mark.parametrize(
    ("choice", "ending", "trouble", "status"),
    [
        ("auto", "time.sleep(60)", "stopped after 1 seconds", 0),
        ("native", "exit('lost')", "status 1. lost", 1),
    ],
)
def test_selftest_outlives_a_trial_that_hangs_or_dies(
    blackwell, monkeypatch, capsys, choice, ending, trouble, status
):
    """That fails the command only where the kernels are turned on."""
    monkeypatch.setenv("FOVEAL_KERNELS", choice)
    card = info_of(blackwell)
    monkeypatch.setattr(foveal, "devices", lambda: [card])
    monkeypatch.setattr("foveal._cli.selftest.SHAPES", {})
    monkeypatch.setattr(native_trial, "SECONDS", 1 if choice == "auto" else 60)
    started = """print('["probe", "gather4", false, ""]', flush=True)"""
    monkeypatch.setattr(native_trial, "CHILD", f"import time; {started}; {ending}")
    assert main(["selftest"]) == status
    output = capsys.readouterr().out
    assert trouble in output
    assert "leave FOVEAL_KERNELS unset" in output


def rising_case(heads, **options):
    """Later keys score higher, so that the output is rescaled as it grows."""
    rng = np.random.default_rng(0)
    case = sparse_case(heads=heads, page_size=None, splits=1, **options)
    slots, dim = case["kv"].shape
    case["kv"] = normal(rng, (slots, dim), case["q"].dtype, np.geomspace(0.1, 6, slots)[:, None])
    case["indices"] = np.sort(rng.integers(slots, size=case["indices"].shape, dtype=np.int32))
    return case


@pytest.mark.parametrize("seed", range(16))
@alone_and_in_pairs
def test_many_schedules(blackwell, heads, seed):
    """Each worker takes tiles of every length in a row, with empty ones and empty blocks among them."""
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 0, 1, 64, 130, 330], 16 if heads < 128 else 8).tolist()
    options = {"tokens": len(lengths), "lengths": lengths, "count": 330, "dtype": [BF16, FP16][seed % 2]}
    if seed % 4 < 2:
        case = rising_case(heads, dim=rng.choice([576, 512]), **options)
    else:
        case = sparse_case(
            heads=heads, kv_format=rng.choice(["v32_fp8", "v4_fp8", "v41_fp4"]).item(), **options
        )
    case["indices"][::3, 64:200] = -1
    check(blackwell, case)


@pytest.mark.parametrize("seed", range(16))
def test_many_schedules_of_the_indexer(blackwell, seed):
    """Tiles of every height follow each other, so scorers share keys, take their own and stand idle."""
    rng = np.random.default_rng(seed)
    queries, keys = rng.integers(8, size=7).tolist(), rng.choice([9, 128, 700, 2000], 7).tolist()
    case = index_case(
        kind="index_fp8", queries=queries, keys=keys, heads=[64, 20][seed % 2], whole_numbers=True
    )
    assert_exactly(run(blackwell, foveal.index_scores, **case), reference.index_scores(**case))


@alone_and_in_pairs
def test_legs_give_the_bits_of_merged_pieces(blackwell, heads):
    case = latent_case(heads=heads, keys=[300] * 6, split_size=128, batch_invariant=True)
    among = check(blackwell, case)
    alone = check(blackwell, case | {name: case[name][:1] for name in ("q", "page_table", "seqlens_k")})
    assert_same_bits([part[:1] for part in among], alone)
    check(blackwell, sparse_case(tokens=1, heads=heads, count=8300, dtype=FP16, splits=1))


@alone_and_in_pairs
def test_a_plan_for_other_requests(blackwell, heads):
    case = latent_case(heads=heads, queries=[1, 2, 1], keys=[200, 70, 5])
    plan = foveal.plan(**put(case, blackwell))
    case["cu_seqlens_q"] = np.array([0, 3, 3, 4], np.int32)
    assert_close(run(blackwell, foveal.attention, **case, plan=plan), expected_of(case))


@pytest.mark.parametrize("heads", [8, 128])
@pytest.mark.parametrize("matrix", ["tree", "bias"])
def test_masks(blackwell, heads, matrix):
    check(blackwell, latent_case(heads=heads, queries=3, keys=[150, 37], ranges="any", matrix=matrix))


@pytest.mark.parametrize(
    ("slip", "warp", "bit", "report"),
    [
        ("lane quarter", SOFTMAX, 0, "but its warp has lanes 32 to 63"),
        ("commit", SCORES, 0, 'deadlock.*"keys_free'),
        ("commit", VALUES, 0, 'deadlock.*"values_done"'),
        ("commit's wait", SCORES, 0, "no wait for a tcgen05.commit"),
        ("commit's wait", VALUES, 0, "no wait for a tcgen05.commit"),
        ("fence before sync", SOFTMAX, 0, "no tcgen05.fence::before_thread_sync"),
        ("fence after sync", SOFTMAX, 0, "no tcgen05.fence::after_thread_sync"),
        ("fence after sync", SCORES, 0, "no tcgen05.fence::after_thread_sync"),
        ("fence after sync", VALUES, 0, "no tcgen05.fence::after_thread_sync"),
        ("proxy fence", SCORES, 0, "no fence.proxy.async"),
        ("wait for loads", SOFTMAX, 0, "after a tcgen05.ld .* no tcgen05.wait"),
        ("wait for stores", SOFTMAX, 0, "after a tcgen05.st .* no tcgen05.wait"),
        ("operand bit", SCORES, 46, "a descriptor with a wrong bit"),
        ("instruction bit", VALUES, 4, "an instruction descriptor with a wrong bit"),
    ],
)
@alone_and_in_pairs
def test_the_model_names_a_planted_fault(modelled, heads, slip, warp, bit, report):
    case = rising_case(heads, tokens=1, count=192)
    with model.planted(slip, warp, bit), pytest.raises(RuntimeError, match=re.compile(report, re.DOTALL)):
        run(modelled, foveal.sparse_attention, **case)


@pytest.mark.parametrize(
    ("slip", "bit", "report"),
    [
        ("lane quarter", 0, "but its warp has lanes 0 to 31"),
        ("commit", 0, "deadlock"),
        ("fence after sync", 0, "no tcgen05.fence::after_thread_sync"),
        ("proxy fence", 0, "no fence.proxy.async"),
        ("instruction bit", 26, "an instruction descriptor with a wrong bit"),
    ],
)
def test_the_model_names_a_fault_planted_in_the_indexer(modelled, slip, bit, report):
    case = index_case(kind="index_fp8", queries=3, keys=[900])
    with model.planted(slip, 4, bit), pytest.raises(RuntimeError, match=report):
        run(modelled, foveal.index_scores, **case)


@pytest.mark.parametrize(("slip", "bits"), [("operand bit", 64), ("instruction bit", 32)])
def test_no_wrong_descriptor_bit_goes_unnoticed(modelled, slip, bits):
    case = sparse_case(tokens=1, heads=4, count=128, splits=1)
    expected = expected_of(case)
    check(modelled, case, expected=expected)
    unnoticed = []
    for bit in range(bits):
        with model.planted(slip, VALUES, bit):
            try:
                check(modelled, case, expected=expected)
            except AssertionError:
                continue
        unnoticed.append(bit)
    assert unnoticed == []
