"""What the layers get in place of a matrix: a description of the keys that each query sees."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """A key is visible if every field allows it. Tensors have 1 in place of `B` if the requests agree."""

    causal: bool = False
    window: tuple[int, int] | None = None
    q_offset: int | Tensor = 0
    ranges: Tensor | None = None  # [B, Sq or 1, 2]
    allowed: Tensor | None = None  # [B, Sq, Sk], only for what has no other description.
    columns: Tensor | None = None  # [B, Sk]: where the keys lie. The other fields then count in this order.

    def all_ranges(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """`[B, Sq, 2]`: the first and the end of each query's keys, by the first four fields."""
        left, right = self.window or (keys + queries, keys + queries)
        positions = torch.arange(queries, device=device)[None] + self.q_offset
        ranges = torch.stack([positions - left, positions + (1 if self.causal else right + 1)], dim=-1)
        return overlap(ranges.clamp(0, keys), self.ranges)

    def to(self, device: torch.device) -> Pattern:
        fields: list[Any] = [self.q_offset, self.ranges, self.allowed, self.columns]
        moved: list[Any] = [each.to(device) if isinstance(each, Tensor) else each for each in fields]
        return Pattern(self.causal, self.window, *moved)


def overlap(ranges: Tensor, others: Tensor | None) -> Tensor:
    if others is None:
        return ranges
    begin, end = torch.maximum(ranges[..., 0], others[..., 0]), torch.minimum(ranges[..., 1], others[..., 1])
    return torch.stack([begin, end], dim=-1)


def _of_matrix(name: str) -> Callable[..., Any]:
    return lambda mask, *args: getattr(mask.as_matrix(), name)(*map(_as_matrix, args))


def _as_matrix(value: Any) -> Any:
    return value.as_matrix() if isinstance(value, Mask) else value


class Mask:
    """Stands for the matrix that "eager" gets, and becomes it for a model that reads or edits its mask."""

    ndim: ClassVar[int] = 4

    def __init__(
        self,
        pattern: Pattern,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        make_matrix: Callable[[], Tensor],
    ) -> None:
        self.pattern, self.shape, self.dtype, self.device = pattern, shape, dtype, device
        self._make_matrix = make_matrix
        self.matrix: Tensor | None = None  # It replaces the pattern once it is made, as it may be written to.

    def as_matrix(self) -> Tensor:
        if self.matrix is None:
            self.matrix = self._make_matrix().to(self.device)
        return self.matrix

    def describes(self, queries: int, keys: int) -> bool:
        """False for a mask that "eager" would broadcast, too."""
        return self.matrix is None and self.shape[2] == queries and self.shape[3] == keys

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> Mask:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Mask | Tensor:
        """A model that is spread over devices moves each layer's arguments."""
        target: Any = args[0] if args else kwargs.get("device")
        if self.matrix is not None or len(args) > 1 or "dtype" in kwargs or not _is_device(target):
            return self.as_matrix().to(*args, **kwargs)
        device = torch.device(target)
        return Mask(self.pattern.to(device), self.shape, self.dtype, device, self._make_matrix)

    def __getitem__(self, index: Any) -> Mask | Tensor:
        """Gemma 4's last layers keep only the last queries, which are still described."""
        every = slice(None)
        queries = index[2] if isinstance(index, tuple) and len(index) == 4 else None
        is_run = isinstance(queries, slice) and queries.step is None
        if self.matrix is not None or not is_run or index != (every, every, queries, every):
            return self.as_matrix()[index]
        kept, pattern = range(self.shape[2])[index[2]], self.pattern
        cut: dict[str, Any] = {
            name: each[:, queries]
            for name, each in (("ranges", pattern.ranges), ("allowed", pattern.allowed))
            if each is not None and each.shape[1] == self.shape[2]
        }
        pattern = dataclasses.replace(pattern, q_offset=pattern.q_offset + kept.start, **cut)
        shape = (*self.shape[:2], len(kept), self.shape[3])
        return Mask(pattern, shape, self.dtype, self.device, lambda: self.as_matrix()[index])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.as_matrix(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Mask, _as_matrix, (args, kwargs or {}))
        return function(*args, **kwargs)


for _name in "add radd sub rsub mul rmul truediv neg eq ne lt le gt ge setitem".split():  # noqa: SIM905
    setattr(Mask, f"__{_name}__", _of_matrix(f"__{_name}__"))


def _is_device(value: object) -> bool:
    return isinstance(value, (str, int, torch.device))
