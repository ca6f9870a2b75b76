"""What a run measured, and the JSON that keeps it."""

import json
import math
import statistics
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, get_args, get_origin

from foveal._bench.cases import COSTS


@dataclass
class Row:
    name: str
    device: str
    failure: str | None = None
    """What was raised, or how the result differs from the reference."""
    kernel: str | None = None
    time_us: float | None = None
    tflops: float | None = None
    gbps: float | None = None
    ceiling_share: float | None = None
    error: float | None = None
    peer: str | None = None
    peer_us: float | None = None
    ratio: float | None = None
    peers_us: dict[str, float] = field(default_factory=dict)
    peer_failures: dict[str, str] = field(default_factory=dict)
    schedules_us: dict[str, float] = field(default_factory=dict)
    host_us: float | None = None
    batch_invariant_percent: float | None = None

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]


@dataclass(frozen=True)
class CostRow:
    name: str
    unit: str
    worst: float
    worst_case: str
    mean: float


@dataclass
class Results:
    machines: dict[str, str] = field(default_factory=dict)
    ceilings: dict[str, dict[str, float]] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def geometric_means(self) -> dict[str, float]:
        """Of the ratios in each group."""
        groups: dict[str, list[float]] = {}
        for row in self.rows:
            if row.ratio:
                groups.setdefault(row.group, []).append(row.ratio)
        return {group: statistics.geometric_mean(ratios) for group, ratios in groups.items()}

    def costs(self) -> list[CostRow]:
        found = []
        for cost in COSTS:
            values = {row.name: value for row in self.rows if (value := getattr(row, cost.field)) is not None}
            if values:
                case, mean = max(values, key=values.__getitem__), statistics.mean(values.values())
                found.append(CostRow(cost.name, cost.unit, values[case], case, mean))
        return found

    def to_json(self) -> str:
        rows = [asdict(row) for row in self.rows]
        for row in rows:
            if row["error"] == math.inf:
                row["error"] = None  # JSON has no infinity, and `failure` tells the story.
        document = {
            "machines": self.machines,
            "ceilings": self.ceilings,
            "cases": rows,
            "geometric_means": self.geometric_means(),
            "costs": [asdict(cost) for cost in self.costs()],
        }
        return json.dumps(document, indent=1)

    def load(self, path: Path) -> None:
        """Adds an earlier run. Its rows replace those of the same name."""
        try:
            machines, ceilings, rows = _parse(json.loads(path.read_bytes()))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not the output of `foveal bench --json`: {error}") from error
        for device, name in machines.items():
            if self.machines.setdefault(device, name) != name:
                raise ValueError(f"{path} was measured on {name}, and the others on {self.machines[device]}")
        self.ceilings |= ceilings
        self.rows = list(({row.name: row for row in self.rows} | rows).values())


def _parse(document: Any) -> tuple[dict[str, str], dict[str, dict[str, float]], dict[str, Row]]:
    _require("the file", document, dict)
    for key, kind in {
        "machines": dict[str, str],
        "ceilings": dict[str, dict[str, float]],
        "cases": list,
    }.items():
        _require(key, document.get(key, MISSING), kind)
    machines, rows = document["machines"], {}
    for number, row in enumerate(document["cases"]):
        place = f"cases[{number}]"
        _require(place, row, dict)
        row = {key: value for key, value in row.items() if key not in ("floor", "goal")}  # From 0.1.0.
        if row.pop("peer_recorded", False):
            row["peer"] = f"{row.get('peer')}, from an earlier run"
        for each in fields(Row):
            if each.name in row or each.default is each.default_factory is MISSING:
                _require(f"{place}.{each.name}", row.get(each.name, MISSING), each.type)
        if unknown := row.keys() - {each.name for each in fields(Row)}:
            raise ValueError(f"{place} has the unknown key {min(unknown)!r}")
        if (row.get("ratio") or 0) < 0:
            raise ValueError(f"{place}.ratio is {row['ratio']}; expected a positive number")
        rows[row["name"]] = Row(**row)
    for device in [*document["ceilings"], *(row.device for row in rows.values())]:
        _require(f"machines.{device}", machines.get(device, MISSING), str)
    return machines, document["ceilings"], rows


def _require(place: str, value: Any, kind: Any) -> None:
    """`kind` is a plain type, one that may be None, or a dictionary's."""
    if value is MISSING:
        raise ValueError(f"{place} is missing")
    if get_origin(kind) is dict:
        _require(place, value, dict)
        for key, item in value.items():
            _require(f"{place}.{key}", item, get_args(kind)[1])
        return
    kinds = get_args(kind) or (kind,)
    is_number = type(value) in (int, float)
    if not (float in kinds and abs(value) < 1e300 if is_number else type(value) in kinds):
        expected = {
            str: "text",
            float: "a finite number",
            dict: "an object",
            list: "a list",
        }
        raise ValueError(f"{place} is {json.dumps(value)[:40]}; expected {expected[kinds[0]]}")
