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


def uploaded(value: Any, device: foveal.DeviceInfo) -> Any:
    is_moved = device.kind != "cpu" and isinstance(value, np.ndarray)
    return DeviceArray.from_numpy(value, device.index) if is_moved else value


def placed(work: AnyWorkload, device: foveal.DeviceInfo) -> AnyWorkload:
    moved = copy.copy(work)
    moved.args = tuple(uploaded(value, device) for value in work.args)
    moved.options = {name: uploaded(value, device) for name, value in work.options.items()}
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
