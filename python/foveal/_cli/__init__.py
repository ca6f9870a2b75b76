"""The `foveal` command. Each subcommand is a module with a docstring, `add_arguments` and `run`."""

import io
import sys
from argparse import ArgumentParser
from collections.abc import Sequence

import foveal
from foveal._cli import bench, demo, info, plan, selftest

_COMMANDS = {"demo": demo, "info": info, "selftest": selftest, "bench": bench, "plan": plan}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # "µs" must not cost a run its report.
    parser = ArgumentParser(prog="foveal", description="Attention kernels for language-model inference.")
    parser.add_argument("--version", action="version", version=f"foveal {foveal.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except (ValueError, OSError, MemoryError) as error:
        print(f"foveal {arguments.command}: {error}", file=sys.stderr)
        return 2
