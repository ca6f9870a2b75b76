"""Tables, for the terminal and for Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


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
        return "\n".join("| " + " | ".join(map(_as_markdown, line)) + " |" for line in lines)


def _as_markdown(text: str) -> str:
    """Text stays text, and on its line. An underscore within a word means nothing in Markdown."""
    return re.sub(r"[\\|*`<\[&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
