"""Foveal against vLLM's own back ends, in real engines with CUDA graphs."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from gpu_cases import CASES

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]
WITH_FOVEAL = [name for name, case in CASES.items() if case.foveal]


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Starts the engines that the selected tests need, side by side: they spend their time compiling."""
    folder = tmp_path_factory.mktemp("engines")

    def run(name):
        command = [sys.executable, Path(__file__).with_name("gpu_engine.py"), name, folder / name]
        with (folder / f"{name}.log").open("w") as log:
            if subprocess.run(command, stdout=log, stderr=log).returncode:
                pytest.fail(f"{name} failed:\n{Path(log.name).read_text()[-3000:]}", pytrace=False)
        return torch.load(folder / name / "results.pt")

    selected = [
        item.callspec.params["name"] for item in request.session.items if item.module is request.module
    ]
    with ThreadPoolExecutor(min(12, len(os.sched_getaffinity(0)))) as pool:
        names = dict.fromkeys([CASES[name].like for name in selected] + selected)
        engines = {name: pool.submit(run, name) for name in names}
        yield lambda name: engines[name].result()


def difference(found, expected):
    """The mean difference in log-probability of the worst request."""
    return max((a - b).abs().mean().item() for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("name", WITH_FOVEAL)
def test_log_probabilities_match_and_would_not_if_attention_were_wrong(results, name):
    found, expected = results(name), results(CASES[name].like)["sound"]
    faults = ["eager", "graphs"] + ["selection"] * (CASES[name].model in ("v32", "glm5", "v4"))
    differences = {run: difference(found[run], expected) for run in ("sound", *faults)}
    print(name, differences)
    assert differences.pop("sound") < CASES[name].tolerance < min(differences.values())
    assert found["waits"] == []
    if CASES[name].invariant:
        assert difference(found["alone"], found["sound"]) == 0
