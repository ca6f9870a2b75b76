"""What the operations and the tensor kinds call their arguments."""

from typing import Any, NamedTuple, TypeAlias, TypeVar

#: A PyTorch tensor, a NumPy array or any DLPack tensor.
Tensor: TypeAlias = Any

#: A type of PyTorch or NumPy, or its name.
DType: TypeAlias = Any

#: The kind of an operation's first tensor, which is that of its results.
T = TypeVar("T")

#: In place of a GPU's index.
CPU = -1


class View(NamedTuple):
    """A tensor's memory, as the extension module reads it."""

    address: int
    dtype: str
    device: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    writable: bool
