"""What a run measured. Its file has a line of JSON for each case, so a run can stop and go on."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

OURS = "Foveal"


@dataclass
class Row:
    name: str
    machine: str
    kernel: str = ""
    flops: int = 0
    cache_bytes: int = 0
    time_us: float | None = None
    host_us: float | None = None
    peers_us: dict[str, float] = field(default_factory=dict)
    variants_us: dict[str, float] = field(default_factory=dict)
    differences: dict[str, float] = field(default_factory=dict)
    """Of each peer's and variant's result from Foveal's."""
    refusals: dict[str, str] = field(default_factory=dict)
    """What the peers raised that don't take the case."""
    failure: str | None = None

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]

    @property
    def peer(self) -> str | None:
        """The fastest."""
        return min(self.peers_us, key=self.peers_us.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """A wrong result wins nothing."""
        if self.failure or not self.peer or not self.time_us:
            return None
        return self.peers_us[self.peer] / self.time_us


def read(paths: Iterable[Path]) -> list[Row]:
    """A later row replaces an earlier one of the same name."""
    rows: dict[str, Row] = {}
    for path in paths:
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            try:
                if line.strip():
                    row = Row(**json.loads(line))
                    rows[row.name] = row
            except (ValueError, TypeError) as error:
                raise ValueError(f"{path}, line {number}, is no row of a run: {error}") from error
    return list(rows.values())
