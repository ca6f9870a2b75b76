"""A plan, and what it shows of itself."""

from __future__ import annotations

from typing import NamedTuple

from foveal import _core
from foveal._types import Tensor


class PlanItem(NamedTuple):
    """One tile of query rows against one range of keys.

    Row `r` is query `r // group` and head `r % group` of its KV head, where `group = H // Hkv`.
    In sparse attention a request is a token, and keys are positions in its index lists.
    """

    worker: int
    request: int
    kv_head: int
    rows: range
    keys: range


class Plan:
    """The work of an attention call, dealt to workers. `foveal.plan` makes one."""

    __slots__ = ("__weakref__", "_memory", "_native")

    def __init__(self, native: _core.Plan, memory: Tensor) -> None:
        self._native = native
        self._memory = memory

    @property
    def schedule(self) -> str:
        """One of "grid", "persistent" and "per_head"."""
        return self._native.schedule

    @property
    def kernel(self) -> str:
        """The name of the kernel that it was made for."""
        return self._native.kernel

    @property
    def items(self) -> list[PlanItem]:
        """Each worker's items, in the order in which it runs them. Waits for the device."""
        return [
            PlanItem(worker, request, kv_head, range(*bounds[:2]), range(*bounds[2:]))
            for worker, request, kv_head, *bounds in self._native.items()
        ]

    @property
    def loads(self) -> list[int]:
        """Each worker's cost: its blocks of keys, and a little for each item. Waits for the device."""
        return self._native.loads()

    def __repr__(self) -> str:
        return f"Plan(kernel={self.kernel!r}, schedule={self.schedule!r})"
