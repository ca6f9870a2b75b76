"""Rewriting the manual's chart, and its tables between `<!-- bench NAME -->` and `<!-- end -->`."""

import re
from itertools import zip_longest
from pathlib import Path

from bench.results import Row
from bench.tables import BLOCKS, grouped
from foveal._cli.ratio_chart import draw_ratios
from foveal._cli.table import as_markdown


def _machine(rows: list[Row]) -> str:
    machines = sorted({row.machine for row in rows})
    if len(machines) > 1:
        raise ValueError(f"one table would mix times from {' and '.join(machines)}")
    return machines[0]


def _block(name: str, rows: list[Row]) -> str | None:
    """None if the run has nothing on the subject."""
    is_about, make = BLOCKS[name]
    if not (rows := list(filter(is_about, rows))):
        return None
    table = make(rows)
    return f"\n{table.markdown() if table.rows else 'None.'}\n\nMeasured on {as_markdown(_machine(rows))}.\n"


def updated(path: Path, rows: list[Row]) -> bytes:
    """The page with new tables. All other bytes stay."""
    page = path.read_bytes()
    markers = list(re.finditer(rb"(?i)(?<!`)<!--\s*(?:bench\s+(\S+?)|end)\s*-->", page))
    if not markers:
        raise ValueError(f"{path} has no `<!-- bench NAME -->` block; the names are {', '.join(BLOCKS)}")
    pieces, kept_from = [], 0
    for start, end in zip_longest(markers[::2], markers[1::2]):
        place = f"{path}, line {len(page[: start.end()].splitlines())}"
        if start[1] is None:
            raise ValueError(f"{place}: `<!-- end -->` closes no block")
        name = start[1].decode(errors="replace")
        if name not in BLOCKS:
            raise ValueError(f"{place}: there is no table {name!r}; the names are {', '.join(BLOCKS)}")
        if end is None or end[1] is not None:
            raise ValueError(f"{place}: the block {name!r} has no `<!-- end -->`")
        if text := _block(name, rows):
            body = text.replace("\n", "\r\n" if b"\r\n" in page else "\n").encode()
            pieces += [page[kept_from : start.end()], body]
            kept_from = end.start()
    return b"".join([*pieces, page[kept_from:]])


def publish(rows: list[Row], pages: list[Path], chart: Path) -> None:
    """Changes nothing unless every page is in order."""
    for page, contents in [(page, updated(page, rows)) for page in pages]:
        page.write_bytes(contents)
    on_gpu = list(filter(BLOCKS["summary"][0], rows))
    if groups := grouped(on_gpu):
        draw_ratios(f"Foveal beside vLLM's kernels on {_machine(on_gpu)}", groups).save(chart)
