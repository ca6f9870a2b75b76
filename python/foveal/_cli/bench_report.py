"""Benchmark results as tables and as a chart."""

import re
from itertools import groupby, zip_longest
from pathlib import Path

from foveal._bench.results import Results, Row
from foveal._bench.runner import SCHEDULES
from foveal._cli.svg import COLOURS, GREY, Picture
from foveal._cli.table import Table

RECORDED_NOTE = (
    "* Not installed in this run: a time recorded earlier on the same kind of card, by the same method."
)
_CEILINGS = {
    "bf16_tflops": "bf16 matrix product, TFLOP/s",
    "fp8_tflops": "FP8 matrix product, TFLOP/s",
    "fp32_tflops": "fp32 matrix product, TFLOP/s",
    "read_gbps": "Reading memory, GB/s",
    "empty_launch_us": "An empty launch, µs",
}


def _amount(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 3}f}"


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _peer(row: Row) -> str:
    return (row.peer or "") + "*" * row.peer_recorded


def _verdict(row: Row) -> str:
    if row.failure:
        return "FAILED"
    if row.ratio is None:
        return ""
    return (
        "below floor" if row.ratio < row.floor else "goal" if row.goal and row.ratio >= row.goal else "floor"
    )


def progress_line(row: Row) -> str:
    parts = []
    if row.time_us:
        parts.append(f"{_amount(row.time_us)} µs on {row.kernel}, error {row.error:.1e}")
    parts += [f"{name} {_amount(time)} µs" for name, time in (row.peers_us | row.schedules_us).items()]
    if row.ratio:
        parts.append(f"ratio {row.ratio:.2f} to {_peer(row)} ({_verdict(row)})")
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
            *map(_amount, (row.time_us, row.tflops, row.gbps)),
            f"{row.ceiling_share:.0%}" if row.ceiling_share else "",
            _peer(row),
            _amount(row.peer_us),
            *map(_ratio, (row.ratio, row.floor, row.goal)),
            _verdict(row),
        ]
        for row in results.rows
    ]
    return Table([*headings, ">Ratio", ">Floor", ">Goal", "Reaches"], rows)


def _summary(results: Results) -> Table:
    rows = []
    for group, mean in results.geometric_means().items():
        members = [row for row in results.rows if row.group == group]
        ratios = [row.ratio for row in members if row.ratio]
        rows.append(
            [
                group,
                results.machines[members[0].device],
                ", ".join(sorted({_peer(row) for row in members if row.ratio})),
                str(len(members)) if len(ratios) == len(members) else f"{len(ratios)} of {len(members)}",
                *map(_ratio, (mean, min(ratios), max(ratios))),
            ]
        )
    return Table(["Group", "Measured on", "Against", ">Cases", ">Geometric mean", ">Worst", ">Best"], rows)


def _ceilings(results: Results) -> Table:
    rows = [
        [results.machines[device], _CEILINGS.get(name, name), _amount(value)]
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
            *(f"{value:g} {cost.unit}" for value in (cost.floor, cost.goal)),
        ]
        for cost in results.costs()
    ]
    return Table(["Cost", ">Mean", ">Worst", "Worst case", ">Floor", ">Goal"], rows)


def _schedules(results: Results) -> Table:
    rows = [
        [row.name, *(_amount(row.schedules_us.get(schedule)) for schedule in SCHEDULES), _amount(row.time_us)]
        for row in results.rows
        if row.schedules_us
    ]
    return Table(["Case", *(f">{schedule} µs" for schedule in (*SCHEDULES, "auto"))], rows)


_TABLES = {
    "ceilings": _ceilings,
    "cases": _cases,
    "schedules": _schedules,
    "costs": _costs,
    "summary": _summary,
}


def as_text(results: Results) -> str:
    parts = ["\n".join(f"{device}: {name}" for device, name in results.machines.items())]
    parts += [table.text() for make in _TABLES.values() if (table := make(results)).rows]
    if any(row.peer_recorded for row in results.rows):
        parts.append(RECORDED_NOTE)
    parts += [f"{row.name}: {row.failure}" for row in results.rows if row.failure]
    return "\n\n".join(parts)


def _markdown(table: Table) -> str:
    if not table.rows:
        return "Not measured."
    is_recorded = any(re.search(r"[^*]\*(,|$)", cell) for row in table.rows for cell in row)
    return table.markdown() + f"\n\n\\{RECORDED_NOTE}" * is_recorded


def updated_page(path: Path, results: Results) -> bytes:
    """The page with new tables between `<!-- bench NAME -->` and `<!-- end -->`. All other bytes stay."""
    page = path.read_bytes()
    markers = list(re.finditer(rb"(?i)(?<!`)<!--\s*(?:bench\s+(\S+?)|end)\s*-->", page))
    if not markers:
        raise ValueError(f"{path} has no `<!-- bench NAME -->` block; the names are {', '.join(_TABLES)}")
    pieces, kept_from = [], 0
    for start, end in zip_longest(markers[::2], markers[1::2]):
        place = f"{path}, line {len(page[: start.end()].splitlines())}"
        if start[1] is None:
            raise ValueError(f"{place}: `<!-- end -->` closes no block")
        name = start[1].decode(errors="replace")
        if name not in _TABLES:
            raise ValueError(f"{place}: there is no table {name!r}; the names are {', '.join(_TABLES)}")
        if end is None or end[1] is not None:
            raise ValueError(f"{place}: the block {name!r} has no `<!-- end -->`")
        body = f"\n{_markdown(_TABLES[name](results))}\n".encode()
        pieces += [page[kept_from : start.end()], body.replace(b"\n", b"\r\n") if b"\r\n" in page else body]
        kept_from = end.start()
    return b"".join([*pieces, page[kept_from:]])


def draw_chart(path: Path, results: Results) -> None:
    ratios = {row.name: row.ratio for row in results.rows if row.ratio}
    if not ratios:
        raise ValueError("no case has a peer to compare with, so there is nothing to plot")
    rows, means = [row for row in results.rows if row.ratio], results.geometric_means()
    groups = [(group, list(members)) for group, members in groupby(rows, lambda row: row.group)]
    left, line, per_ratio = 150, 16, 440 / max(1.5, *ratios.values())
    picture = Picture(860, 70 + line * (len(rows) + 2 * len(groups)))
    picture.text(12, 22, "Foveal's speed over its fastest peer's (the dashed line is a tie)", bold=True)
    y = 34
    for group, members in groups:
        device = results.machines[members[0].device]
        picture.text(12, y + line, f"{group} on {device}: geometric mean {means[group]:.2f}", bold=True)
        top = y = y + line + 8
        for row in members:
            ratio = ratios[row.name]
            picture.text(left - 8, y + 11, row.name.partition("/")[2], anchor="end")
            picture.bar(
                left, y + 1, ratio * per_ratio, line - 3, COLOURS[0] if ratio >= 1 else GREY, row.name
            )
            picture.text(left + max(ratio, 1) * per_ratio + 6, y + 11, f"{ratio:.2f}  {_peer(row)}")
            y += line
        picture.vertical_line(left + per_ratio, top, y)
        y += line - 8
    if any(row.peer_recorded for row in rows):
        picture.text(12, y + line + 4, RECORDED_NOTE)
    picture.save(path)
