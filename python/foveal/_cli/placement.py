"""Running a workload whose inputs are NumPy arrays on any device, without PyTorch."""

import copy
import time
from typing import Any, TypeVar

import numpy as np

import foveal
from foveal._bench.workloads import Call, Workload
from foveal._device import DeviceArray, time_on_device

AnyWorkload = TypeVar("AnyWorkload", bound=Workload)


def best_device() -> foveal.DeviceInfo:
    return max(foveal.devices(), key=lambda device: (device.kind == "cuda", device.processors))


def placed(work: AnyWorkload, device: foveal.DeviceInfo) -> AnyWorkload:
    if device.kind == "cpu":
        return work

    def upload(value: Any) -> Any:
        return DeviceArray.from_numpy(value, device.index) if isinstance(value, np.ndarray) else value

    moved = copy.copy(work)
    moved.args = tuple(map(upload, work.args))
    moved.options = {name: upload(value) for name, value in work.options.items()}
    return moved


def downloaded(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(downloaded, result))
    return result.numpy() if isinstance(result, DeviceArray) else result


def seconds(call: Call, device: foveal.DeviceInfo) -> float:
    if device.kind == "cuda":
        return time_on_device(call, device.index)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
