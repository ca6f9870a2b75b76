"""The Blackwell kernels: their probes, which calls reach them, and that none does by default."""

import pytest
from support import info_of

from foveal import _core

pytestmark = pytest.mark.on_blackwell


@pytest.fixture
def blackwell(gpu, monkeypatch):
    if not (info_of(gpu).architecture in ("sm_100", "sm_103") and _core.native_probes()):
        pytest.skip("needs the kernels for sm_100f, and such a card")
    monkeypatch.setenv("FOVEAL_KERNELS", "native")
    return gpu


def test_every_probe_passes_and_tells_what_each_warp_reads(blackwell):
    card = info_of(blackwell).index
    findings = {name: _core.run_native_probe(card, n) for n, name in enumerate(_core.native_probes())}
    assert {name: seen for name, (passed, seen) in findings.items() if not passed} == {}
    _, seen = findings["where the sums of a pair's 128 rows lie"]
    assert seen.splitlines()[6] == "block 1, warp 2: lanes 0-31 read rows 64-95, columns 64-127"
