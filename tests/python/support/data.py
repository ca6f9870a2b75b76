"""Element types, simple arrays and memory layouts."""

import math

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
FP16 = np.dtype(np.float16)
FP32 = np.dtype(np.float32)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
STALE_PAGE = 2147480000


def types_of(device):
    return [BF16, FP16, FP32] if device == "cpu" else [BF16, FP16]


def normal(rng, shape, dtype=BF16, scale=1.0):
    return (rng.standard_normal(shape, np.float32) * np.asarray(scale, np.float32)).astype(dtype)


def filled(values, shape, dtype=BF16):
    """An array whose leading axes hold `values`, repeated along the others."""
    values = np.asarray(values, np.float32).astype(dtype)
    return np.broadcast_to(values.reshape(values.shape + (1,) * (len(shape) - values.ndim)), shape).copy()


def poisoned(shape, dtype):
    return np.full(math.prod(shape) * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)


def ints(values, dtype=np.int32):
    return np.array(values, dtype)


def offsets(lengths, dtype=np.int32):
    return np.cumsum([0, *lengths]).astype(dtype)


def relaid(array, layout):
    """The same elements, laid out differently, with poison in the gaps."""
    if layout == "contiguous":
        return array
    if layout == "head_major":
        return np.ascontiguousarray(array.swapaxes(-2, -3)).swapaxes(-2, -3) if array.ndim > 2 else array
    shape, step = array.shape, 16 // array.itemsize
    if layout == "padded_rows":
        view = poisoned((*shape[:-1], shape[-1] + step), array.dtype)[..., : shape[-1]]
    elif layout == "odd_rows":
        view = poisoned((*shape[:-1], shape[-1] + 3), array.dtype)[..., 1 : shape[-1] + 1]
    elif layout == "strided_last":
        view = poisoned((*shape, 2), array.dtype)[..., 0]
    else:
        size = math.prod(shape[1:])
        first, stride = {"padded_pages": (0, (size // step + 3) * step), "odd_pages": (1, size + 3)}[layout]
        view = poisoned((shape[0], stride), array.dtype)[:, first : first + size].reshape(shape)
    view[...] = array
    return view
