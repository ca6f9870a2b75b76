"""Each example checks its own result and says so by its exit status."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        status = runpy.run_path(str(EXAMPLES / name))["main"]()
        printed = capsys.readouterr().out
        assert status == 0, printed
        return printed

    return run


@pytest.fixture(scope="module")
def model():
    pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{MODEL} can't be downloaded: {type(error).__name__}")


@pytest.mark.not_on_model
def test_decode_step(run_example, device):
    printed = run_example(
        "decode_step.py", "--device", device, "--prompts", 60, 2045, "--heads", 16, "--steps", 8
    )
    assert "lengths [69, 2054]" in printed


def test_real_activations(run_example, model, tmp_path):
    recording = tmp_path / "recording.npz"
    printed = run_example(
        "real_activations.py", "--model", model, "--tokens", 96, "--top", 40, "--save", recording
    )
    assert printed.count(" ok\n") >= 18
    assert run_example("real_activations.py", "--replay", recording, "--top", 40) == printed


def test_generation_gives_the_same_text_as_sdpa(run_example, model):
    printed = run_example("generate.py", "--model", model, "--device", "cpu", "--tokens", 16)
    assert "are the same" in printed
    assert printed.count("tokens/s") == 2


def test_torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    printed = subprocess.check_output(
        [*torchrun, "--nproc-per-node=2", EXAMPLES / "sharded_cache.py"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        text=True,
    )
    assert printed.count("on 2 ranks") == 2
