"""The plans that an engine's layers share during one step, on PyTorch tensors."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._tracing import is_traced


class StepPlans:
    """Attention calls of which the first of each kind plans, and the later ones take its plan.

    A plan serves only the stream and the graph capture that made it. Anywhere else it might not have been
    written yet, or ever.
    """

    def __init__(self) -> None:
        self._plans: dict[Hashable, foveal.Plan] = {}
        self._place: Hashable = None

    def attention(self, *tensors: Tensor, out: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
        return foveal.attention(*tensors, plan=self._plan(tensors, options), out=out, **options)

    def sparse_attention(
        self, *tensors: Tensor, out: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        return foveal.sparse_attention(*tensors, plan=self._plan(tensors, options), out=out, **options)

    def clear(self) -> None:
        self._plans.clear()

    def _plan(self, tensors: tuple[Tensor, ...], options: dict[str, Any]) -> foveal.Plan | None:
        if is_traced(tensors[0]):
            return None
        if (place := _place_of_work(tensors[0])) != self._place:
            self._place = place
            self.clear()
        # The layers of one model may differ in their masks, and in the sizes and formats of their caches.
        kind = (*options, *map(_without_contents, (*tensors, *options.values())))
        plan = self._plans.get(kind)
        if plan is None:
            plan = self._plans[kind] = foveal.plan(*tensors, **options)
        return plan


def _without_contents(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(value) if isinstance(value, list) else value


def _place_of_work(tensor: Tensor) -> Hashable:
    """The device, its current stream, and the number of the capture that the stream is in."""
    if not tensor.is_cuda:
        return None
    device = tensor.get_device()
    stream = torch._C._cuda_getCurrentRawStream(device)
    status, capture = ctypes.c_int(), ctypes.c_uint64()
    if stream != 0:  # The default stream can't be captured.
        _driver().cuStreamGetCaptureInfo_v2(
            ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(capture), None, None, None
        )
    return device, stream, capture.value if status.value else None


@functools.cache
def _driver() -> ctypes.CDLL:
    """PyTorch tells whether a stream is being captured, but not into which graph."""
    return ctypes.CDLL("libcuda.so.1")
