"""Draw how a batch is dealt out to the device's workers."""

import statistics
from argparse import ArgumentParser, Namespace
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import numpy as np

import foveal
from foveal._bench.arrays import NumpyArrays, Tensor
from foveal._bench.cases import CASES
from foveal._bench.machines import use_threads
from foveal._bench.runner import SCHEDULES
from foveal._bench.shapes import LATENT_VALUE_DIM, Dense
from foveal._bench.workloads import DenseWorkload
from foveal._cli.arguments import lengths, positive, refuse_beside, threads
from foveal._cli.placement import best_device, placed, uploaded
from foveal._cli.svg import COLOURS, Picture, check_svg_name

_SHAPES = {name: shape for name, shape in CASES.items() if isinstance(shape, Dense)}
_MOST_ROWS = 2**25  # Queries times heads.
_MOST_TABLE_ENTRIES = 2**26


class _Blanks(NumpyArrays):
    """A plan depends on shapes and lengths alone."""

    def normal(self, *shape: int, dtype: str = "bfloat16") -> Tensor:
        return np.zeros(shape, dtype)


def add_arguments(parser: ArgumentParser) -> None:
    batch = parser.add_mutually_exclusive_group()
    batch.add_argument("case", nargs="?", help="a dense case of `foveal bench`, such as prefill/ragged")
    batch.add_argument(
        "--keys", type=lengths, default="32768,15x1024", help="each request's keys (default: %(default)s)"
    )
    add = parser.add_argument
    add("--queries", type=lengths, help="each request's queries, or one count for all (default: 1)")
    add("--heads", type=positive, help="query heads (default: 32)")
    add("--kv-heads", type=positive, help="KV heads (default: 8)")
    add("--head-size", type=positive, help="(default: 128)")
    add("--latent", action="store_true", help="latent attention: one KV head, of sizes 576 and 512")
    add("--schedule", choices=("auto", *SCHEDULES), default="auto")
    add("--threads", type=threads, help="plan for so many CPU threads (default: for the best device)")
    add("-o", "--output", type=Path, default="foveal-plan.svg", metavar="FILE.svg")


def _shape(arguments: Namespace) -> Dense:
    if arguments.case:
        if arguments.case not in _SHAPES:
            raise ValueError(f"{arguments.case!r} is not a dense case; they are {', '.join(_SHAPES)}")
        refuse_beside("a case", arguments, "queries", "heads", "kv_heads", "head_size", "latent")
        return _SHAPES[arguments.case]
    keys, queries, heads = arguments.keys, arguments.queries or (1,), arguments.heads or 32
    if len(queries) not in (1, len(keys)):
        raise ValueError(f"--queries gives {len(queries)} requests, and --keys {len(keys)}")
    queries *= len(keys) // len(queries)
    if sum(queries) * heads > _MOST_ROWS:
        raise ValueError(
            f"--queries and --heads make {sum(queries) * heads} rows, too many to allocate and draw; "
            f"expected at most {_MOST_ROWS}"
        )
    if not arguments.latent:
        size = arguments.head_size or 128
        return Dense(queries, keys, heads, arguments.kv_heads or 8, size, size, page=16)
    for name, fixed in {"kv_heads": 1, "head_size": 576}.items():
        if getattr(arguments, name) != fixed:
            refuse_beside("--latent, which has one KV head of size 576", arguments, name)
    return Dense(queries, keys, heads, 1, 576, LATENT_VALUE_DIM, page=64, latent=True)


def _plan(shape: Dense, device: foveal.DeviceInfo, schedule: str) -> foveal.Plan:
    if not shape.page:
        return placed(DenseWorkload(shape, _Blanks()), device).plan(schedule)
    # The table names one page throughout, so no cache is needed.
    table = len(shape.keys), -(-max(shape.keys) // shape.page)
    if table[0] * table[1] > _MOST_TABLE_ENTRIES:
        raise ValueError(
            f"--keys needs a page table of {list(table)}; expected at most {_MOST_TABLE_ENTRIES} entries"
        )
    tokens = (len(shape.queries), shape.queries[0]) if shape.uniform_queries else (sum(shape.queries),)
    arrays: dict[str, Any] = {
        "q": np.zeros((*tokens, shape.heads, shape.dim), "bfloat16"),
        "k": np.zeros((1, shape.page, shape.kv_heads, shape.dim), "bfloat16"),
        "v": None if shape.latent else np.zeros((1, shape.page, shape.kv_heads, shape.value_dim), "bfloat16"),
        "cu_seqlens_q": None
        if shape.uniform_queries
        else np.array([0, *accumulate(shape.queries)], np.int32),
        "seqlens_k": np.array(shape.keys, np.int32),
        "page_table": np.zeros(table, np.int32),
    }
    arrays = {name: uploaded(array, device) for name, array in arrays.items()}
    return foveal.plan(
        arrays.pop("q"), **arrays, causal=shape.causal, value_dim=shape.value_dim, schedule=schedule
    )


def _draw(plan: foveal.Plan, title: list[str]) -> Picture:
    loads = plan.loads
    largest = max(*loads, 1)
    left, top, width, line = 56, 74, 880, min(max(660 / len(loads), 0.5), 22)
    picture = Picture(left + width + 16, top + line * len(loads) + 16)
    for number, text in enumerate([*title, "A row is a worker, a box an item and a colour a request."]):
        picture.text(12, 22 + 18 * number, text, bold=number == 0)
    for worker in range(0, len(loads), int(16 / line) + 1):
        picture.text(left - 6, top + (worker + 0.5) * line + 4, str(worker), anchor="end")
    for worker, group in groupby(plan.items, lambda item: item.worker):
        items, x = list(group), float(left)
        # Only whole lists have a load, so their items share it by their keys.
        per_key = width * loads[worker] / largest / sum(len(item.keys) + 1 for item in items)
        for item in items:
            length = (len(item.keys) + 1) * per_key
            tooltip = (
                f"request {item.request}, KV head {item.kv_head}, "
                f"rows [{item.rows.start}, {item.rows.stop}), keys [{item.keys.start}, {item.keys.stop})"
            )
            colour = COLOURS[item.request % len(COLOURS)]
            picture.bar(x, top + worker * line, max(length - 1, 0.7 * length), 0.85 * line, colour, tooltip)
            x += length
    return picture


def run(arguments: Namespace) -> int:
    check_svg_name(arguments.output)
    shape, device = _shape(arguments), best_device()
    if arguments.threads:
        use_threads(arguments.threads)
        device = next(device for device in foveal.devices() if device.kind == "cpu")
    plan = _plan(shape, device, arguments.schedule)
    title = [
        f"{plan.kernel} on {device.name}: the {plan.schedule} schedule",
        f"{len(shape.keys):,} requests in {len(plan.items):,} items for {len(plan.loads):,} workers; "
        f"the largest load is {max(plan.loads):,} and the mean {statistics.mean(plan.loads):,.1f}.",
    ]
    _draw(plan, title).save(arguments.output)
    print(*title, f"Drew {arguments.output}", sep="\n")
    return 0
