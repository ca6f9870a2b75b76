"""The least that it takes to use a GPU with NumPy alone: arrays, waiting and timing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of its types.)
import numpy as np
from numpy.typing import DTypeLike, NDArray

from foveal import _core
from foveal._types import CPU, View

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_NO_WAIT = (-1, 1)  # A consumer that asks for none, and one on the default stream.


class DeviceArray:
    """A contiguous array on the GPU of that index. Work on it runs on the default stream."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, index: int = 0) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self.index = index
        self._buffer = _core.Buffer(index, math.prod(shape) * self.dtype.itemsize)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self.view = View(self._buffer.address, self.dtype.name, index, self.shape, strides, True)

    @classmethod
    def from_numpy(cls, array: NDArray[Any], index: int = 0) -> DeviceArray:
        copy = cls(array.shape, array.dtype, index)
        contiguous = np.ascontiguousarray(array)
        copy._buffer.upload(contiguous.ctypes.data)
        return copy

    def numpy(self) -> NDArray[Any]:
        """Waits for the device, and copies."""
        array = np.empty(self.shape, self.dtype)
        self._buffer.download(array.ctypes.data)
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CPU, 0) if self.index == CPU else (_DLPACK_CUDA, self.index)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        del max_version  # Every consumer takes the capsule without a version.
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared, on its own device")
        if self.index != CPU and stream is not None and stream not in _NO_WAIT:
            _core.wait_for_default_stream(self.index, stream)
        return _core.make_capsule(self.view, self)


def synchronize(index: int = 0) -> None:
    """Waits for all work on a GPU."""
    _core.synchronize(index)


def time_on_device(function: Callable[[], object], index: int = 0) -> float:
    """The seconds between two events on the default stream, before and after what `function` queues."""
    return _core.time_on_device(function, index)
