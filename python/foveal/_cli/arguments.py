"""Types of command-line arguments."""

import re
from argparse import ArgumentTypeError, Namespace

_MOST_THREADS = 1024  # OpenMP ends the process if it cannot start them.
_MOST_REQUESTS = 2**16
_MOST_KEYS = 2**31 - 1


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def threads(text: str) -> int:
    if positive(text) > _MOST_THREADS:
        raise ArgumentTypeError(f"expected at most {_MOST_THREADS}, got {text}")
    return int(text)


def lengths(text: str) -> tuple[int, ...]:
    """Reads "8192, 3x128" as (8192, 128, 128, 128)."""
    found: list[int] = []
    for part in text.strip().removesuffix(",").split(","):
        match = re.fullmatch(r"\s*(?:(\d+)\s*[xX*\u00d7]\s*)?(\d+)\s*", part)
        if match is None:
            raise ArgumentTypeError(f"expected lengths like 8192,64x4096; got {part!r} in {text!r}")
        if match[2].startswith("0") and int(match[2]) > 0:
            raise ArgumentTypeError(f"a comma separates requests, not thousands; got {text!r}")
        times, length = positive(match[1] or "1"), positive(match[2])
        if length > _MOST_KEYS:
            raise ArgumentTypeError(f"expected at most {_MOST_KEYS} a request, got {length}")
        if len(found) + times > _MOST_REQUESTS:
            raise ArgumentTypeError(f"expected at most {_MOST_REQUESTS} requests, got {text!r}")
        found += [length] * times
    return tuple(found)


def refuse_beside(reason: str, arguments: Namespace, *names: str) -> None:
    """Raises if an option was given that `reason` leaves without effect."""
    for name in names:
        if getattr(arguments, name):
            raise ValueError(f"--{name.replace('_', '-')} does not go with {reason}")
