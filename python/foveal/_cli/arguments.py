"""Types of command-line arguments."""

from argparse import ArgumentTypeError

_MOST_THREADS = 1024  # OpenMP ends the process if it cannot start them.


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def threads(text: str) -> int:
    if positive(text) > _MOST_THREADS:
        raise ArgumentTypeError(f"expected at most {_MOST_THREADS}, got {text}")
    return int(text)


def lengths(text: str) -> tuple[int, ...]:
    """Reads "8192,3x128" as (8192, 128, 128, 128)."""
    found: list[int] = []
    for part in text.split(","):
        times, _, length = part.rpartition("x")
        found += [positive(length)] * positive(times or "1")
    return tuple(found)
