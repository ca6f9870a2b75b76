"""Time Foveal beside PyTorch, checking each result against the reference."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import foveal
from foveal import _core
from foveal._bench import cases
from foveal._bench.arrays import optional_module
from foveal._bench.machines import Cpu, Gpu
from foveal._bench.results import Results
from foveal._bench.runner import Runner
from foveal._cli import bench_report
from foveal._cli.arguments import refuse_beside, threads
from foveal._cli.svg import check_svg_name

_STANDARD_OUTPUT = "-"
_OF_MEASURING = ("schedules", "no_peers", "no_ceilings", "threads")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", nargs="*", metavar="case", help="names, prefixes or globs (default: all that can run here)")
    add("--list", action="store_true", help="name the cases, and run none")
    add("--json", nargs="?", const=_STANDARD_OUTPUT, metavar="FILE", help="write JSON to FILE, or print it")
    add("--plot", nargs="?", const="foveal-bench.svg", metavar="FILE.svg", help="draw the ratios as a chart")
    add("--schedules", action="store_true", help="also time each of the three schedules")
    add("--no-peers", action="store_true", help="don't time PyTorch")
    add("--no-ceilings", action="store_true", help="don't measure the most that the device can do")
    add("--threads", type=threads, help="for the CPU cases (default: 2)")
    add("--load", type=Path, nargs="+", metavar="FILE", help="report earlier runs' JSON, and measure nothing")


def _progress(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def _gpu_obstacle() -> str | None:
    if not any(device.kind == "cuda" for device in foveal.devices()):
        return f"there is no GPU. {_core.why_no_gpu()}"
    torch = optional_module("torch")
    return None if torch and torch.cuda.is_available() else "they need PyTorch, built for CUDA"


def _runnable(patterns: list[str]) -> tuple[list[str], list[cases.Cost]]:
    chosen, costs = cases.select(patterns or [""])
    on_cpu = [name for name in chosen if cases.device_of(name) == "cpu"]
    if on_cpu == chosen or not (obstacle := _gpu_obstacle()):
        return chosen, costs
    if not on_cpu:
        raise ValueError(f"the GPU cases cannot run: {obstacle}")
    _progress(f"Leaving out {len(chosen) - len(on_cpu)} GPU cases: {obstacle}")
    return on_cpu, costs


def _measure(arguments: Namespace, results: Results) -> None:
    chosen, costs = _runnable(arguments.cases)
    runners: dict[str, Runner] = {}
    for number, name in enumerate(chosen, 1):
        if (device := cases.device_of(name)) not in runners:
            machine = Cpu(arguments.threads or 2) if device == "cpu" else Gpu()
            _progress(machine.name)
            ceilings = {} if arguments.no_ceilings else machine.ceilings()
            results.machines[device], results.ceilings[device] = machine.name, ceilings
            runners[device] = Runner(machine, ceilings, costs, not arguments.no_peers, arguments.schedules)
        _progress(f"[{number}/{len(chosen)}] {name}: ", end="")
        results.rows.append(runners[device].measure(name, cases.CASES[name]))
        _progress(bench_report.progress_line(results.rows[-1]))
        _save(arguments, results)  # A run that is cut short keeps what it has.


def _save(arguments: Namespace, results: Results) -> None:
    if arguments.json not in (None, _STANDARD_OUTPUT):
        Path(arguments.json).write_text(results.to_json() + "\n", encoding="utf-8")


def run(arguments: Namespace) -> int:
    if arguments.json and cases.matching(arguments.json):  # As in `foveal bench --json cpu`.
        arguments.cases.append(arguments.json)
        arguments.json = _STANDARD_OUTPUT
    if arguments.plot:
        check_svg_name(Path(arguments.plot))
    if arguments.list:
        refuse_beside("--list", arguments, "json", "plot", "load", *_OF_MEASURING)
        chosen, costs = cases.select(arguments.cases or [""])
        print("\n".join(chosen + [cost.name for cost in costs]))
        return 0

    results = Results()
    if arguments.load:
        refuse_beside("--load", arguments, *_OF_MEASURING)
        for path in arguments.load:
            results.load(path)
        if arguments.cases:
            names = cases.select(arguments.cases)[0]
            results.rows = [row for row in results.rows if row.name in names]
        _save(arguments, results)
    else:
        _measure(arguments, results)

    print(results.to_json() if arguments.json == _STANDARD_OUTPUT else bench_report.as_text(results))
    if arguments.plot:
        bench_report.draw_chart(Path(arguments.plot), results)
        _progress(f"Drew {arguments.plot}")
    return 1 if any(row.failure for row in results.rows) else 0
