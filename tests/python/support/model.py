"""The host model of the card as a device. docs/host-model.md says how to build it."""

import contextlib
import ctypes
import functools
import math

import numpy as np

import foveal
from foveal import _core
from foveal._device import DeviceArray

BLACKWELL = "sm_100"
DLPACK_CUDA = 2
DLPACK_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "bfloat16": 4, "c": 5, "b": 6, "float8_e4m3fn": 10}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


@functools.cache
def cards():
    """Each modelled card's index, by its architecture. Empty in any other build."""
    return {card.architecture: card.index for card in foveal.devices() if card.name.startswith("Host model")}


@functools.cache
def _library():
    library = ctypes.CDLL(_core.__file__)
    library.foveal_model_kernel.restype = ctypes.c_char_p
    library.foveal_model_plant.restype = ctypes.c_bool
    return library


def seed(value):
    """The same seed and the same calls give the same schedule."""
    _library().foveal_model_seed(ctypes.c_uint64(value))


@contextlib.contextmanager
def planted(slip, warp, bit=0):
    """Meanwhile, that warp of every block makes a slip that tests/model/card/planted.cc names."""
    assert _library().foveal_model_plant(slip.encode(), warp, bit), f"there is no slip called {slip}"
    try:
        yield
    finally:
        _library().foveal_model_plant(slip.encode(), -1, 0)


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
        memory = (ctypes.c_uint8 * size).from_address(array.view.address)
        memory.owner = array  # So that every view and capsule keeps it alive.
        return cls(np.frombuffer(memory, np.uint8).view(array.dtype).reshape(array.shape), array)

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
        """NumPy's capsule of the bits, with the true device and type written in."""
        capsule = self._elements.view(f"u{self.dtype.itemsize}").__dlpack__()
        head = _DLTensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
        head.device_type, head.device_index = self.__dlpack_device__()
        head.type_code = DLPACK_TYPE_CODES.get(self.dtype.name) or DLPACK_TYPE_CODES[self.dtype.kind]
        return capsule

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
