"""Making seeded inputs, with NumPy or directly on a PyTorch device. Types are given by name."""

import importlib
from typing import Any, Protocol, TypeAlias

import ml_dtypes  # noqa: F401 (teaches NumPy the names of bf16 and FP8)
import numpy as np

Tensor: TypeAlias = Any


def optional_module(name: str) -> Any:
    """The module, or None if it is not installed."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None


class Arrays(Protocol):
    def normal(self, *shape: int, dtype: str = "bfloat16") -> Tensor: ...

    def distinct(self, rows: int, count: int, among: int) -> Tensor:
        """In each row, `count` different int32 below `among`, in random order."""

    def copy(self, values: Any, dtype: str = "int32") -> Tensor: ...

    def zero_bytes(self, *shape: int) -> Tensor: ...

    def all_finite(self, tensor: Tensor) -> bool: ...


class NumpyArrays:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def normal(self, *shape: int, dtype: str = "bfloat16") -> Tensor:
        return self._random.standard_normal(shape, np.float32).astype(dtype)

    def distinct(self, rows: int, count: int, among: int) -> Tensor:
        return np.array([self._random.choice(among, count, replace=False) for _ in range(rows)], np.int32)

    def copy(self, values: Any, dtype: str = "int32") -> Tensor:
        return np.array(values, dtype)

    def zero_bytes(self, *shape: int) -> Tensor:
        return np.zeros(shape, np.uint8)

    def all_finite(self, tensor: Tensor) -> bool:
        return bool(np.isfinite(tensor).all())


class TorchArrays:
    def __init__(self, device: str) -> None:
        self._torch: Any = importlib.import_module("torch")
        self._device = device
        self._seeded = {"device": device, "generator": self._torch.Generator(device).manual_seed(0)}

    def normal(self, *shape: int, dtype: str = "bfloat16") -> Tensor:
        drawn_as = "bfloat16" if dtype.startswith("float8") else dtype
        values = self._torch.randn(shape, dtype=getattr(self._torch, drawn_as), **self._seeded)
        return values.to(getattr(self._torch, dtype))

    def distinct(self, rows: int, count: int, among: int) -> Tensor:
        return self._torch.rand(rows, among, **self._seeded).topk(count).indices.int()

    def copy(self, values: Any, dtype: str = "int32") -> Tensor:
        return self._torch.from_numpy(np.array(values, dtype)).to(self._device)

    def zero_bytes(self, *shape: int) -> Tensor:
        return self._torch.zeros(shape, dtype=self._torch.uint8, device=self._device)

    def all_finite(self, tensor: Tensor) -> bool:
        return bool(tensor.isfinite().all())
