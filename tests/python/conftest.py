"""The `device` and `gpu` fixtures, the markers and the time-outs."""

import functools
import os
import sys

import pytest

# Before NumPy loads: the reference's products are small, and idle BLAS threads spin against the kernels'.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("USE_HUB_KERNELS", "0")  # Or transformers downloads some as it loads a model.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # A spinning thread would hold up another worker's.

pytest.register_assert_rewrite("support")

GPU_SECONDS = 30
CPU_SECONDS = 300
GPU_LOST = pytest.StashKey[str]()


def pytest_addoption(pluginmanager):
    pluginmanager.import_plugin("support.model_plugin")


def pytest_collection_modifyitems(config, items):
    """Only the thread method ends a test that hangs inside a kernel. `--timeout` changes the limit."""
    for item in items:
        if item.get_closest_marker("timeout") is None:
            default = GPU_SECONDS if item.get_closest_marker("gpu") else CPU_SECONDS
            item.add_marker(pytest.mark.timeout(config.getoption("timeout") or default, method="thread"))


@functools.cache
def why_no_gpu():
    import foveal

    if not any(device.kind == "cuda" for device in foveal.devices()):
        return "no usable NVIDIA GPU, or a build without CUDA"
    try:
        import torch
    except ImportError:
        return "GPU tests need PyTorch"
    return None if torch.cuda.is_available() else "this PyTorch has no CUDA"


def pytest_collection_finish(session):
    """Starting CUDA takes long when many workers do it at once, and is no part of the first test's time."""
    if any(item.get_closest_marker("gpu") for item in session.items) and not why_no_gpu():
        sys.modules["torch"].ones(1, device="cuda").item()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    if reason := why_no_gpu():
        pytest.skip(reason)
    if culprit := item.config.stash.get(GPU_LOST, None):
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # pytest-xdist starts a new worker, which gets a new context.
        pytest.exit(f"{culprit} left the GPU unusable in this process", returncode=1)


def pytest_runtest_teardown(item):
    """After a fault in a kernel every CUDA call fails, which would bury the one failure that matters."""
    if item.get_closest_marker("gpu") is None or why_no_gpu():
        return
    try:
        sys.modules["torch"].cuda.synchronize()
    except RuntimeError:
        item.config.stash[GPU_LOST] = item.nodeid


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A kernel's fault belongs to the test that launched it."""
    result = yield
    if item.get_closest_marker("gpu"):
        sys.modules["torch"].cuda.synchronize()
    return result


def pytest_generate_tests(metafunc):
    """`device` is each back end, by PyTorch's name for it, and `gpu` each but the CPU.

    The model's build adds its cards, such as "sm_90", for tests that don't take PyTorch.
    """
    from support import model

    gpus = [pytest.param("cuda", marks=pytest.mark.gpu)]
    takes_torch = "torch" in metafunc.fixturenames or hasattr(metafunc.module, "torch")
    if not takes_torch and metafunc.definition.get_closest_marker("not_on_model") is None:
        blackwell = metafunc.definition.get_closest_marker("on_blackwell")
        takes_others = not (blackwell and blackwell.kwargs.get("only"))
        cards = [card for card in model.cards() if (blackwell if card == model.BLACKWELL else takes_others)]
        gpus += [pytest.param(card, marks=pytest.mark.model) for card in cards]
    for name, values in [("device", ["cpu", *gpus]), ("gpu", gpus)]:
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, values)


@pytest.fixture
def hopper(gpu):
    from support import is_hopper

    if not is_hopper(gpu):
        pytest.skip("needs Hopper's kernels")
    return gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def rng():
    import numpy as np

    return np.random.default_rng(0)
