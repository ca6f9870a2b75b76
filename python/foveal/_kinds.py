"""How the extension module reads, makes and returns each kind of tensor."""

from __future__ import annotations

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from foveal._device import DeviceArray
from foveal._tracing import is_watched
from foveal._types import CPU, Tensor, View

_DLPACK_GPUS = (2, 13)  # CUDA's device memory and its managed memory.
_DLPACK_DEFAULT_STREAM = 1
# DLPack has a flag for arrays that must not change, but these libraries don't set it.
_IMMUTABLE_LIBRARIES = frozenset({"jax", "jaxlib", "pyarrow", "tensorflow"})


class Kind(ABC):
    #: PyTorch's table of C functions, with which the extension module bypasses the methods below.
    exchange_api: object = None
    #: Tells the library that a tensor is written to.
    mark_written: Callable[[Tensor], None] | None = None
    is_immutable = False
    #: The library may reuse a tensor's memory on a stream that can't be made to wait, so the host must.
    hides_streams = False

    @abstractmethod
    def describe(self, name: str, tensor: Tensor, first: Kind) -> object:
        """A `View` or a DLPack capsule, for a call on the stream of `first`. Errors name the argument."""

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> Tensor:
        return DeviceArray(shape, dtype, device)

    def hand_over(self, result: Tensor, like: Tensor) -> Tensor:
        """What the caller gets for a tensor that `empty` made."""
        return result

    def stream(self, device: int) -> int:
        return 0


class _NumPy(Kind):
    def describe(self, name: str, tensor: Tensor, first: Kind) -> View:
        if type(tensor) is not np.ndarray and isinstance(tensor, np.ma.MaskedArray):
            raise TypeError(f"{name}: got a masked array; expected a plain one")
        size = tensor.itemsize or 1
        if any(
            stride % size and count > 1 for stride, count in zip(tensor.strides, tensor.shape, strict=True)
        ):
            raise ValueError(f"{name}: got byte strides {tensor.strides}; expected multiples of {size}")
        strides = tuple(stride // size for stride in tensor.strides)
        writable = tensor.flags.writeable
        return View(tensor.ctypes.data, _numpy_name(tensor.dtype), CPU, tensor.shape, strides, writable)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> Tensor:
        return np.empty(shape, dtype)


class _Torch(Kind):
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        # What PyTorch's own compiled code allocates with, in a third of the time of `torch.empty`.
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self.empty_strided_cpu = getattr(guards, "_empty_strided_cpu", None)
        self.empty_strided_cuda = getattr(guards, "_empty_strided_cuda", None)
        self.current_device = getattr(torch._C, "_cuda_getDevice", None)
        self.mark_written = torch.autograd.graph.increment_version

    def describe(self, name: str, tensor: Tensor, first: Kind) -> View:
        if tensor.requires_grad and self._torch.is_grad_enabled():
            raise ValueError(
                f"{name}: got a tensor that requires a gradient, but Foveal has no backward pass; "
                "expected a detached tensor, or a call under torch.no_grad()"
            )
        if tensor.layout != self._torch.strided or tensor.is_nested:
            raise TypeError(f"{name}: got a sparse or nested tensor; expected a strided one")
        if tensor.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name}: got a tensor on device {tensor.device}; expected cpu or cuda")
        if not isinstance(first, _Torch) and is_watched(self._torch):
            raise TypeError(
                f"{name}: got a traced tensor after another library's; expected PyTorch tensors alone"
            )
        self._require_plain(name, tensor)
        device = tensor.device.index if tensor.is_cuda else CPU
        return View(tensor.data_ptr(), dtype_name(tensor.dtype), device, tensor.shape, tensor.stride(), True)

    def _require_plain(self, name: str, tensor: Tensor) -> None:
        """The extension module's short cut makes the same checks, and leaves the message to this."""
        torch = self._torch
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
            raise TypeError(
                f"{name}: got a tensor that a transform such as vmap has wrapped; expected a plain one"
            )
        if tensor.is_neg():
            raise ValueError(f"{name}: got a view that is yet to be negated; expected its resolve_neg()")
        if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            raise ValueError(
                f"{name}: got a tensor with a tangent, but Foveal has no derivatives; expected its primal"
            )
        if tensor.numel() > 0 and tensor.data_ptr() == tensor.storage_offset() * tensor.element_size():
            raise ValueError(
                f"{name}: got a tensor whose storage has no memory; expected one that holds its values"
            )

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> Tensor:
        place = "cpu" if device == CPU else f"cuda:{device}"
        return self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=place)

    def stream(self, device: int) -> int:
        return int(self._torch.cuda.current_stream(device).cuda_stream)


class _TorchWrapper(Kind):
    """A subclass that gives operators another meaning, such as DTensor. Its memory isn't its value."""

    def describe(self, name: str, tensor: Tensor, first: Kind) -> View:
        raise TypeError(
            f"{name}: got a {type(tensor).__name__}, which wraps its values; expected a plain tensor"
        )


class _Own(Kind):
    def describe(self, name: str, tensor: Tensor, first: Kind) -> object:
        return tensor.view


class _DLPack(Kind):
    """Any other library. DLPack has no current stream, so its calls run on the default one."""

    def describe(self, name: str, tensor: Tensor, first: Kind) -> object:
        device_type, index = tensor.__dlpack_device__()
        options = {}
        if device_type in _DLPACK_GPUS:
            options["stream"] = first.stream(index) or _DLPACK_DEFAULT_STREAM
        try:
            try:
                return tensor.__dlpack__(max_version=(1, 1), **options)
            except TypeError:
                return tensor.__dlpack__(**options)
        except BufferError as error:
            raise ValueError(f"{name}: got a tensor that can't be shared through DLPack: {error}") from error

    def hand_over(self, result: Tensor, like: Tensor) -> Tensor:
        if hasattr(like, "__array_namespace__"):
            library = like.__array_namespace__()
        else:
            library = sys.modules.get(type(like).__module__.partition(".")[0])
        if hasattr(library, "from_dlpack"):
            return library.from_dlpack(result)
        return result.numpy() if result.index == CPU else result


class _Immutable(_DLPack):
    is_immutable = True
    hides_streams = True


class _CuPy(_DLPack):
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> Tensor:
        with self._cupy.cuda.Device(device):
            return self._cupy.empty(shape, dtype)

    def hand_over(self, result: Tensor, like: Tensor) -> Tensor:
        return result

    def stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)


def kind_of(tensor_type: Any) -> Kind | None:
    """None if it is no type of tensor. A library that has not been imported has made no tensor."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and issubclass(tensor_type, torch.Tensor):
        is_plain = tensor_type.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        return _Torch(torch) if is_plain else _TorchWrapper()
    if cupy is not None and issubclass(tensor_type, cupy.ndarray):
        return _CuPy(cupy)
    if issubclass(tensor_type, np.ndarray):
        return _NumPy()
    if issubclass(tensor_type, DeviceArray):
        return _Own()
    if hasattr(tensor_type, "__dlpack__") and not issubclass(tensor_type, np.generic):
        libraries = {base.__module__.partition(".")[0] for base in tensor_type.__mro__}
        return _Immutable() if libraries & _IMMUTABLE_LIBRARIES else _DLPack()
    return None


@functools.cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return str(dtype)  # Unlike `name`, this shows a foreign byte order.


def dtype_name(dtype: Any) -> str:
    """Of a type of PyTorch, or of anything that NumPy takes for one."""
    try:
        return _numpy_name(np.dtype(dtype))
    except TypeError:
        return str(dtype).removeprefix("torch.")
