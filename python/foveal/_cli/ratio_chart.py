"""Speed ratios as dots on a logarithmic axis."""

import math
import statistics

from foveal._cli.svg import COLOURS, GREY, Picture

_TIE = 1.03
_KEY = {"ahead": COLOURS[0], "within 3%": GREY, "behind": COLOURS[3]}
_GRID = "#e1e4e8"
_LEFT, _WIDTH, _TOP, _LINE = 220, 540, 62, 26


def _colour(ratio: float) -> str:
    return _KEY["ahead" if ratio > _TIE else "behind" if ratio < 1 / _TIE else "within 3%"]


def _ticks(ratios: list[float]) -> list[float]:
    """Round numbers that take in the ratios and a tie."""
    low, high = min(0.8, *ratios), max(1.25, *ratios)
    powers = [2.0**power for power in range(math.floor(math.log2(low)), math.ceil(math.log2(high)) + 1)]
    ticks = sorted({*powers, *((0.67, 0.8, 1.25, 1.5, 3) if len(powers) < 7 else ())})
    first, last = max(t for t in ticks if t <= low), min(t for t in ticks if t >= high)
    return [tick for tick in ticks if first <= tick <= last]


def draw_ratios(title: str, lines: dict[str, dict[str, float]]) -> Picture:
    """A line for each label, with a dot for each of its named ratios."""
    ticks = _ticks([ratio for ratios in lines.values() for ratio in ratios.values()])
    bottom, right = _TOP + _LINE * len(lines), _LEFT + _WIDTH + 84

    def x(ratio: float) -> float:
        return _LEFT + _WIDTH * math.log(ratio / ticks[0]) / math.log(ticks[-1] / ticks[0])

    picture = Picture(right + 16, bottom + 52)
    picture.text(12, 22, title, bold=True)
    picture.text(12, 46, "A dot is a case:")
    for place, (meaning, colour) in enumerate(_KEY.items()):
        picture.dot(_LEFT + 100 * place, 42, colour, meaning)
        picture.text(_LEFT + 100 * place + 10, 46, meaning)
    picture.text(right, 46, "Geometric mean", anchor="end")
    for tick in ticks:
        picture.vertical_line(x(tick), _TOP, bottom, "black" if tick == 1 else _GRID)
        picture.text(x(tick), bottom + 16, f"{tick:g}", anchor="middle")
    picture.text(_LEFT + _WIDTH / 2, bottom + 38, "The fastest peer's time over Foveal's", anchor="middle")
    for number, (label, ratios) in enumerate(lines.items()):
        y = _TOP + _LINE * (number + 0.5)
        picture.text(_LEFT - 12, y + 4, label, anchor="end")
        for place, (name, ratio) in enumerate(ratios.items()):
            picture.dot(x(ratio), y + (0, -4, 4)[place % 3], _colour(ratio), f"{name}: {ratio:.2f}")
        picture.text(right, y + 4, f"{statistics.geometric_mean(ratios.values()):.2f}", anchor="end")
    return picture
