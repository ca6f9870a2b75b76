"""Tables, for the terminal and for Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


def amount(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 3}f}"


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


@dataclass(frozen=True)
class Table:
    """A heading that starts with ">" marks a column of numbers."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    @property
    def _titles(self) -> list[str]:
        return [heading.removeprefix(">") for heading in self.headings]

    def text(self) -> str:
        lines = [self._titles, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        layouts = [
            f"{'>' if heading.startswith('>') else '<'}{width}"
            for heading, width in zip(self.headings, widths, strict=True)
        ]
        return "\n".join("  ".join(map(format, line, layouts)).rstrip() for line in lines)

    def markdown(self) -> str:
        rule = ["--:" if heading.startswith(">") else "---" for heading in self.headings]
        lines = [self._titles, rule, *self.rows]
        return "\n".join("| " + " | ".join(map(as_markdown, line)) + " |" for line in lines)


def as_markdown(text: str) -> str:
    """Text stays text, and on its line. An underscore within a word means nothing in Markdown."""
    return re.sub(r"[\\|*`<\[&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
