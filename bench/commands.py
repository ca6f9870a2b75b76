"""The command line: measure, report and publish."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

import torch

from bench import pages, results, tables
from bench.cases import CASES
from bench.measuring import measure
from bench.results import Row
from foveal._bench.cases import device_of
from foveal._bench.machines import Cpu, Gpu, Machine
from foveal._cli.arguments import threads
from foveal._cli.svg import check_svg_name
from foveal._cli.table import amount, ratio

_ROOT = Path(__file__).parents[1]
_CPU_THREADS = min(8, len(os.sched_getaffinity(0)))


def _chosen(patterns: list[str]) -> list[str]:
    """In the order of the patterns."""
    names: list[str] = []
    for pattern in patterns or [""]:
        if not (found := [name for name in CASES if fnmatchcase(name, pattern + "*")]):
            raise ValueError(f"no case matches {pattern!r}; `python -m bench list` names them all")
        names += found
    return list(dict.fromkeys(names))


def _machine(device: str, cpu_threads: int) -> Machine:
    if device == "cpu":
        return Cpu(cpu_threads)
    if not torch.cuda.is_available() or not find_spec("vllm"):
        raise ValueError("the GPU cases need an NVIDIA GPU, PyTorch built for CUDA, and vLLM 0.36")
    return Gpu()


def _print_report(rows: list[Row]) -> int:
    makers = (tables.portable, tables.schedules, tables.costs, tables.shortfalls, tables.summary)
    parts = [table.text() for make in makers if (table := make(rows)).rows]
    failures = [f"FAILED {row.name}: {row.failure}" for row in rows if row.failure]
    print(*parts, *failures, sep="\n\n")
    return 1 if failures else 0


def _measure(arguments: Namespace) -> int:
    path, names = arguments.run, _chosen(arguments.cases)
    if path.suffix != ".jsonl":
        raise ValueError(f"the first argument is the run's file, whose name ends in .jsonl; got {path}")
    done = {row.name for row in results.read([path] if path.exists() else []) if not row.failure}
    names = [name for name in names if name not in done]
    machines = {device: _machine(device, arguments.threads) for device in set(map(device_of, names))}
    with path.open("a", encoding="utf-8") as file:
        for name in names:
            row = measure(name, machines[device_of(name)], arguments.quick)
            print(json.dumps(asdict(row)), file=file, flush=True)
            outcome = (
                row.failure or f"{amount(row.time_us):>7} µs  {ratio(row.ratio)}  {row.peer or 'no peer'}"
            )
            print(f"{name:42} {outcome}", file=sys.stderr)
    return _print_report(results.read([path]))


def _list(arguments: Namespace) -> int:
    print(*_chosen(arguments.cases), sep="\n")
    return 0


def _report(arguments: Namespace) -> int:
    rows = results.read(arguments.runs)
    print(tables.cases(rows).text(), end="\n\n")
    return _print_report(rows)


def _publish(arguments: Namespace) -> int:
    check_svg_name(arguments.chart)
    order = {name: place for place, name in enumerate(CASES)}
    rows = sorted(results.read(arguments.runs), key=lambda row: order.get(row.name, len(order)))
    pages.publish(rows, arguments.pages, arguments.chart)
    return _print_report(rows)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m bench", description="Times Foveal beside vLLM's kernels.")
    commands = parser.add_subparsers(required=True, dest="command")
    measuring, listing, reporting, publishing = (
        commands.add_parser(name, help=text, description=text)
        for name, text in {
            "measure": "Time the cases that the run's file doesn't hold yet.",
            "list": "Name the cases.",
            "report": "Print runs, and set them beside their floors.",
            "publish": "Rewrite the manual's tables and chart from runs.",
        }.items()
    )
    measuring.add_argument("run", type=Path, metavar="RUN.jsonl")
    measuring.add_argument("--quick", action="store_true", help="fewer replays, with less rest")
    measuring.add_argument("--threads", type=threads, default=_CPU_THREADS, help="for the CPU cases")
    for command in (measuring, listing):
        command.add_argument("cases", nargs="*", help="prefixes, which may hold wildcards (default: all)")
    for command in (reporting, publishing):
        command.add_argument("runs", type=Path, nargs="+", metavar="RUN.jsonl")
    manual = [_ROOT / "README.md", _ROOT / "docs/performance.md"]
    publishing.add_argument("--pages", type=Path, nargs="+", default=manual, metavar="FILE.md")
    publishing.add_argument("--chart", type=Path, default=_ROOT / "docs/speed.svg", metavar="FILE.svg")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    command = {"measure": _measure, "list": _list, "report": _report, "publish": _publish}[arguments.command]
    try:
        return command(arguments)
    except (ValueError, OSError) as error:
        print(f"bench {arguments.command}: {error}", file=sys.stderr)
        return 2
