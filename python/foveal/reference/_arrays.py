"""From the callers' tensors to NumPy arrays."""

import sys
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Tensor: TypeAlias = Any
Array: TypeAlias = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)


def _is_torch(tensor: Tensor) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def _bits(tensor: Tensor) -> Tensor:
    """A PyTorch tensor's elements as integers, which NumPy and every PyTorch kernel understand."""
    torch = sys.modules["torch"]
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.detach().view(integers[tensor.element_size()])


def numpy_type(dtype: Any) -> np.dtype[Any]:
    """The NumPy type for a NumPy or PyTorch type."""
    return np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)


def to_numpy(tensor: Tensor) -> Array:
    """A tensor as a NumPy array of the same element type (bf16 and FP8 through `ml_dtypes`)."""
    if _is_torch(tensor):
        return np.asarray(_bits(tensor).cpu().numpy()).view(numpy_type(tensor.dtype))
    if hasattr(tensor, "__dlpack__") and not hasattr(tensor, "__array__"):
        return np.from_dlpack(tensor)
    return np.asarray(tensor)


def indexable(tensor: Tensor) -> Tensor:
    """Leaves a PyTorch tensor on its device, so that only the rows in use are copied from there."""
    return tensor if _is_torch(tensor) else to_numpy(tensor)


def gather(tensor: Tensor, pages: Array, rows: Array) -> Array:
    """`tensor[pages, rows]`."""
    if _is_torch(tensor):
        return to_numpy(_bits(tensor)[pages, rows]).view(numpy_type(tensor.dtype))
    return np.asarray(tensor[pages, rows])


def floats(tensor: Tensor) -> Array:
    with np.errstate(invalid="ignore"):  # Unused memory may hold signalling NaNs.
        return to_numpy(tensor).astype(np.float64)


def integers(tensor: Tensor) -> Array:
    return to_numpy(tensor).astype(np.int64)
