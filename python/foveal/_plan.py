"""A plan, and what it shows of itself."""

from __future__ import annotations

from typing import Any, NamedTuple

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

    def __init__(self, memory: Tensor, cuts: dict[str, int], native: _core.Plan | None = None) -> None:
        """Of a plan that a graph makes or passes on, there is no `native`: only a tensor in its memory."""
        self._memory = memory
        self._cuts = cuts  # `splits` or `split_size`, if it was given one.
        self._own_native = native
        if native is not None and hasattr(memory, "untyped_storage"):
            memory.untyped_storage().foveal_plan = native

    @property
    def _native(self) -> _core.Plan | None:
        """None if the tensor is a copy. A call with such a plan plans for itself."""
        return self._own_native or getattr(self._memory.untyped_storage(), "foveal_plan", None)

    @property
    def _known(self) -> _core.Plan:
        if self._native is None:
            raise ValueError(
                "a graph made this plan and has not kept it; plan outside the graph to look at one"
            )
        return self._native

    def _whole_memory(self) -> Tensor:
        return (
            self._memory
            if self._own_native
            else self._memory.new_empty(0).set_(self._memory.untyped_storage())
        )

    @property
    def schedule(self) -> str:
        """One of "grid", "persistent" and "per_head"."""
        return self._known.schedule

    @property
    def kernel(self) -> str:
        """The name of the kernel that it was made for."""
        return self._known.kernel

    @property
    def items(self) -> list[PlanItem]:
        """Each worker's items, in the order in which it runs them. Waits for the device."""
        return [
            PlanItem(worker, request, kv_head, range(*bounds[:2]), range(*bounds[2:]))
            for worker, request, kv_head, *bounds in self._known.items()
        ]

    @property
    def loads(self) -> list[int]:
        """Each worker's cost: its blocks of keys, and a little for each item. Waits for the device."""
        return self._known.loads()

    def __repr__(self) -> str:
        if self._native is None:
            return "Plan()"
        return f"Plan(kernel={self.kernel!r}, schedule={self.schedule!r})"


def make_plan(operation: str, args: tuple[Any, ...], options: dict[str, Any], earlier: Plan | None) -> Plan:
    """`options` are those of the call and `schedule`. A plan and a workspace among them are the call's."""
    make = getattr(_core, f"plan_{operation}")
    if earlier is None:
        native, memory = make(args, options | {"plan": None, "workspace": None})
        return Plan(memory, cuts_among(options), native)
    if earlier._native is not None:
        earlier._native.become(
            make(args, options | {"plan": earlier, "workspace": earlier._whole_memory()})[0]
        )
    return earlier


def cuts_among(options: dict[str, Any]) -> dict[str, int]:
    return {name: options[name] for name in ("splits", "split_size") if options.get(name) is not None}
