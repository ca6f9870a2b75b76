"""The host model of the card as a device. docs/host-model.md says how to build it."""

import ctypes
import functools
import math

import numpy as np

import foveal
from foveal import _core
from foveal._device import DeviceArray
from foveal._types import View

DLPACK_CUDA = 2


@functools.cache
def cards():
    """Each modelled card's index, by its architecture. Empty in any other build."""
    return {card.architecture: card.index for card in foveal.devices() if card.name.startswith("Host model")}


@functools.cache
def _library():
    library = ctypes.CDLL(_core.__file__)
    library.foveal_model_kernel.restype = ctypes.c_char_p
    return library


def seed(value):
    """The same seed and the same calls give the same schedule."""
    _library().foveal_model_seed(ctypes.c_uint64(value))


def launches():
    """How often each kernel in the build has run, by its name and template arguments."""
    counts, count = {}, ctypes.c_int()
    while name := _library().foveal_model_kernel(len(counts), ctypes.byref(count)):
        assert name.decode() not in counts, f"two kernels are called {name}"
        counts[name.decode()] = count.value
    return counts


class ModelArray:
    """A DLPack tensor on a modelled card. That memory is the host's, so NumPy can index and read it."""

    def __init__(self, elements, owner):
        self._elements, self._owner = elements, owner
        self.shape, self.dtype, self.ndim = elements.shape, elements.dtype, elements.ndim

    @classmethod
    def from_dlpack(cls, array):
        """Takes the `DeviceArray`s in which Foveal returns results."""
        size = math.prod(array.shape) * array.dtype.itemsize
        memory = np.frombuffer((ctypes.c_uint8 * size).from_address(array.view.address), np.uint8)
        return cls(memory.view(array.dtype).reshape(array.shape), array)

    @classmethod
    def from_bytes(cls, card, memory, offset, like):
        """Copies `memory` to `offset` in an allocation that ends with it, and views it as `like` does."""
        whole = cls.from_dlpack(DeviceArray((offset + len(memory),), np.uint8, cards()[card]))
        whole[offset:] = memory
        return cls(np.ndarray(like.shape, like.dtype, whole._elements, offset, like.strides), whole._owner)

    def __array_namespace__(self):
        return type(self)

    def __dlpack_device__(self):
        return DLPACK_CUDA, self._owner.index

    def __dlpack__(self, **options):
        array = self._elements
        strides = tuple(stride // array.itemsize for stride in array.strides)
        view = View(array.ctypes.data, array.dtype.name, self._owner.index, array.shape, strides, True)
        return _core.make_capsule(view, self)

    def __array__(self, dtype=None, copy=None):
        return np.array(self._elements, dtype)

    def __len__(self):
        return len(self._elements)

    def __getitem__(self, index):
        part = self._elements[index]
        assert part.size == 0 or np.may_share_memory(part, self._elements), "only views stay on the card"
        return ModelArray(part, self._owner)

    def __setitem__(self, index, value):
        self._elements[index] = value
