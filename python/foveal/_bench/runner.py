"""Measuring one case."""

from collections.abc import Sequence
from dataclasses import dataclass

from foveal._bench import baselines
from foveal._bench.arrays import optional_module
from foveal._bench.cases import BATCH_INVARIANT, HOST_TIME, Cost, device_of
from foveal._bench.machines import Gpu, Machine
from foveal._bench.results import Row
from foveal._bench.shapes import Selection, Shape
from foveal._bench.workloads import AttentionWorkload, Call, Check, Workload, make_workload

SCHEDULES = ("grid", "persistent", "per_head")


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@dataclass(frozen=True)
class Runner:
    machine: Machine
    ceilings: dict[str, float]
    costs: Sequence[Cost] = ()
    peers: bool = True
    schedules: bool = False

    def measure(self, name: str, shape: Shape) -> Row:
        """Whatever goes wrong is reported in the row, so that the other cases still run."""
        row = Row(name, device_of(name))
        try:
            work = make_workload(shape, self.machine.arrays())
            row.kernel = work.kernel()
            row.time_us = self._checked_time(row, work, work.call())
            self._add_rates(row, shape, row.time_us)
            if self.peers:
                self._time_peers(row, work, row.time_us)
            if isinstance(work, AttentionWorkload):
                self._time_variants(row, work, row.time_us)
        except Exception as error:
            row.failure = describe(error)
        return row

    def _checked_time(self, row: Row, work: Workload, call: Call, variant: str | None = None) -> float:
        checks: list[Check] = []
        time_us = self.machine.microseconds(call, lambda result: checks.append(work.check(result)))
        row.error = max(checks[0].error, row.error or 0)
        if not checks[0].ok and not row.failure:
            row.failure = f"wrong result{f' with {variant}' if variant else ''}: {checks[0].text}"
        return time_us

    def _add_rates(self, row: Row, shape: Shape, time_us: float) -> None:
        row.tflops, row.gbps = shape.flops / time_us / 1e6, shape.bytes / time_us / 1e3
        fp8 = isinstance(shape, Selection) and shape.fp8 and "fp8_tflops" in self.ceilings
        peak = self.ceilings.get(
            "fp32_tflops" if row.device == "cpu" else f"{'fp8' if fp8 else 'bf16'}_tflops"
        )
        if peak:
            row.ceiling_share = max(row.tflops / peak, row.gbps / self.ceilings["read_gbps"])

    def _time_peers(self, row: Row, work: Workload, time_us: float) -> None:
        if not (torch := optional_module("torch")):
            return
        for name, call in (baselines.on_cpu if row.device == "cpu" else baselines.on_gpu)(
            work, torch
        ).items():
            try:
                row.peers_us[name] = self.machine.microseconds(call)
            except Exception as error:
                row.peer_failures[name] = describe(error)
        if row.peers_us:
            row.peer = min(row.peers_us, key=row.peers_us.__getitem__)
            row.peer_us = row.peers_us[row.peer]
            row.ratio = None if row.failure else row.peer_us / time_us  # A wrong result wins nothing.

    def _time_variants(self, row: Row, work: AttentionWorkload, time_us: float) -> None:
        wanted = [cost for cost in self.costs if row.name in cost.cases]
        if HOST_TIME in wanted and isinstance(self.machine, Gpu):
            row.host_us = self.machine.host_microseconds(work.call())
        if BATCH_INVARIANT in wanted:
            invariant_us = self._checked_time(row, work, work.call(batch_invariant=True), "batch_invariant")
            row.batch_invariant_percent = 100 * (invariant_us / time_us - 1)
        for schedule in SCHEDULES if self.schedules else ():
            row.schedules_us[schedule] = self._checked_time(row, work, work.call(schedule), schedule)
