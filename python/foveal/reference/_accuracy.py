"""The accuracy that Foveal promises, and how it is measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foveal.reference._arrays import Array, Tensor, floats, to_numpy

L2_LIMITS = {"bfloat16": 3e-3, "float16": 5e-4, "float32": 1e-5}
LSE_LIMIT = 3e-5
FP8_L2_LIMIT = 4e-2
FP8_LSE_LIMIT = 2e-3


@dataclass(frozen=True)
class Accuracy:
    """How far a result is from the reference's. An error is infinite if the result has a stray NaN."""

    l2: float
    """`|out - expected| / |expected|` in the L2 norm."""
    l2_limit: float
    """What Foveal promises for `l2` in the output's type, for unit-normal values."""
    lse: float
    """The largest `|lse - expected| / max(1, |expected|)`."""
    largest: float
    """The largest error of one element of `out`."""
    lse_limit: float = LSE_LIMIT

    @property
    def ok(self) -> bool:
        return self.l2 <= self.l2_limit and self.lse <= self.lse_limit

    def __str__(self) -> str:
        return (
            f"L2 error {self.l2:.1e} (limit {self.l2_limit:.0e}), "
            f"lse error {self.lse:.1e} (limit {self.lse_limit:.0e})"
        )


def errors(actual: Tensor, expected: Tensor) -> Array:
    """Absolute errors: 0 between equal infinities, and infinite for a NaN."""
    actual, expected = floats(actual), floats(expected)
    if actual.shape != expected.shape:
        raise ValueError(f"the result has shape {actual.shape}; expected {expected.shape}")
    with np.errstate(invalid="ignore"):
        difference = np.where(actual == expected, 0, np.abs(actual - expected))
    return np.where(np.isnan(difference), np.inf, difference)


def lse_errors(actual: Tensor, expected: Tensor) -> Array:
    size = np.abs(floats(expected))
    return np.asarray(errors(actual, expected) / np.where(np.isfinite(size), np.maximum(size, 1), 1))


def accuracy(result: tuple[Tensor, ...], expected: tuple[Tensor, ...], *, fp8: bool = False) -> Accuracy:
    """Compares `(out, lse, ...)` from an operation with `(out, lse, ...)` from its reference.

    `fp8` applies the bounds of e4m3 queries over an e4m3 cache.
    """
    for name, given in (("result", result), ("expected", expected)):
        if not isinstance(given, Sequence):
            raise TypeError(f"{name}: got {type(given).__name__}; expected a tuple (out, lse, ...)")
    out = to_numpy(result[0])
    error = errors(out, expected[0])
    distance, size = float(np.linalg.norm(error)), float(np.linalg.norm(floats(expected[0])))
    return Accuracy(
        l2=distance / size if size > 0 else (0.0 if distance == 0 else math.inf),
        l2_limit=FP8_L2_LIMIT if fp8 else L2_LIMITS[out.dtype.name],
        lse=float(lse_errors(result[1], expected[1]).max(initial=0)),
        largest=float(error.max(initial=0)),
        lse_limit=FP8_LSE_LIMIT if fp8 else LSE_LIMIT,
    )
