"""Benchmark results as tables and as a chart."""

from pathlib import Path

from foveal._bench.results import Results, Row
from foveal._bench.runner import SCHEDULES
from foveal._cli.ratio_chart import draw_ratios
from foveal._cli.table import Table, amount, ratio

_CEILINGS = {
    "bf16_tflops": "bf16 matrix product, TFLOP/s",
    "fp8_tflops": "FP8 matrix product, TFLOP/s",
    "fp32_tflops": "fp32 matrix product, TFLOP/s",
    "read_gbps": "Reading memory, GB/s",
    "empty_launch_us": "An empty launch, µs",
}


def progress_line(row: Row) -> str:
    parts = []
    if row.time_us:
        parts.append(f"{amount(row.time_us)} µs on {row.kernel}, error {row.error:.1e}")
    parts += [f"{name} {amount(time)} µs" for name, time in (row.peers_us | row.schedules_us).items()]
    if row.ratio:
        parts.append(f"ratio {row.ratio:.2f} to {row.peer}")
    if row.host_us is not None:
        parts.append(f"host {row.host_us:.1f} µs")
    if row.batch_invariant_percent is not None:
        parts.append(f"batch-invariant {row.batch_invariant_percent:+.0f}%")
    parts += [f"{name} failed: {why}" for name, why in row.peer_failures.items()]
    return "; ".join([*parts, f"FAILED: {row.failure}"] if row.failure else parts)


def _cases(results: Results) -> Table:
    headings = ["Case", "Kernel", ">µs", ">TFLOP/s", ">GB/s", ">Of ceiling", "Fastest peer", ">Peer µs"]
    rows = [
        [
            row.name,
            row.kernel or "",
            *map(amount, (row.time_us, row.tflops, row.gbps)),
            f"{row.ceiling_share:.0%}" if row.ceiling_share else "",
            row.peer or "",
            amount(row.peer_us),
            "FAILED" if row.failure else ratio(row.ratio),
        ]
        for row in results.rows
    ]
    return Table([*headings, ">Ratio"], rows)


def _summary(results: Results) -> Table:
    rows = []
    for group, mean in results.geometric_means().items():
        members = [row for row in results.rows if row.group == group]
        ratios = [row.ratio for row in members if row.ratio]
        rows.append(
            [
                group,
                results.machines[members[0].device],
                ", ".join(sorted({row.peer or "" for row in members if row.ratio})),
                str(len(members)) if len(ratios) == len(members) else f"{len(ratios)} of {len(members)}",
                *map(ratio, (mean, min(ratios), max(ratios))),
            ]
        )
    return Table(["Group", "Measured on", "Against", ">Cases", ">Geometric mean", ">Worst", ">Best"], rows)


def _ceilings(results: Results) -> Table:
    rows = [
        [results.machines[device], _CEILINGS.get(name, name), amount(value)]
        for device, ceilings in results.ceilings.items()
        for name, value in ceilings.items()
    ]
    return Table(["Device", "Ceiling", ">Measured"], rows)


def _costs(results: Results) -> Table:
    rows = [
        [
            cost.name,
            *(f"{value:.1f} {cost.unit}" for value in (cost.mean, cost.worst)),
            cost.worst_case,
        ]
        for cost in results.costs()
    ]
    return Table(["Cost", ">Mean", ">Worst", "Worst case"], rows)


def _schedules(results: Results) -> Table:
    rows = [
        [row.name, *(amount(row.schedules_us.get(schedule)) for schedule in SCHEDULES), amount(row.time_us)]
        for row in results.rows
        if row.schedules_us
    ]
    return Table(["Case", *(f">{schedule} µs" for schedule in (*SCHEDULES, "auto"))], rows)


def as_text(results: Results) -> str:
    parts = ["\n".join(f"{device}: {name}" for device, name in results.machines.items())]
    tables = [make(results) for make in (_ceilings, _cases, _schedules, _costs, _summary)]
    parts += [table.text() for table in tables if table.rows]
    parts += [f"{row.name}: {row.failure}" for row in results.rows if row.failure]
    return "\n\n".join(parts)


def draw_chart(path: Path, results: Results) -> None:
    lines = {row.name: {f"{row.name}, against {row.peer}": row.ratio} for row in results.rows if row.ratio}
    if not lines:
        raise ValueError("no case has a peer to compare with, so there is nothing to plot")
    draw_ratios(f"Foveal beside PyTorch on {' and '.join(results.machines.values())}", lines).save(path)
