"""The single-tile probes, and the arrays that let NumPy alone drive a device."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import info_of

import foveal
from foveal import _core
from foveal._device import DeviceArray, time_on_device
from foveal._types import CPU


@pytest.mark.memcheck
def test_every_probe_passes(gpu):
    card = info_of(gpu)
    verdicts = dict(_core.run_probes(card.index))
    assert [name for name, passed in verdicts.items() if not passed] == []
    assert any("mma.sync" in name for name in verdicts)
    runs_hopper_code = card.architecture == "sm_90" and "sm_90a" in foveal.cuda_architectures()
    assert any("wgmma" in name for name in verdicts) == runs_hopper_code


def test_device_arrays_go_through_a_call(device, torch):
    scores = np.arange(12).astype(bfloat16).reshape(6, 2).T
    indices = foveal.top_k(DeviceArray.from_numpy(scores, CPU if device == "cpu" else 0), 2)
    assert isinstance(indices, DeviceArray)
    assert indices.numpy().tolist() == [[4, 5], [4, 5]]
    shared = torch.from_dlpack(indices)
    del indices
    assert shared.device.type == device
    assert shared.tolist() == [[4, 5], [4, 5]]


@pytest.mark.gpu
def test_the_timer_sees_the_work_on_the_device(torch):
    assert time_on_device(lambda: torch.cuda._sleep(20_000_000)) > 0.005


def test_a_gpu_that_is_not_there_raises():
    with pytest.raises(RuntimeError, match="cuda:999"):
        DeviceArray((1,), np.uint8, 999)
