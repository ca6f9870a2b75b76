"""Just enough SVG for charts."""

from html import escape
from pathlib import Path

COLOURS = ("#2f6fb3", "#e08a2c", "#3d9b63", "#c4484c", "#8466b8", "#2aa1b0", "#c96aa5", "#8f8f33")
GREY = "#8c939b"


def check_svg_name(path: Path) -> None:
    if path.suffix != ".svg":
        raise ValueError(f"the picture is an SVG, so its name must end in .svg; got {path}")


class Picture:
    def __init__(self, width: float, height: float) -> None:
        self._parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
            f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="sans-serif" font-size="12" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="white"/>',
        ]

    def bar(self, x: float, y: float, width: float, height: float, colour: str, tooltip: str) -> None:
        self._parts.append(
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.2f}" height="{height:.1f}" fill="{colour}">'
            f"<title>{escape(tooltip)}</title></rect>"
        )

    def dot(self, x: float, y: float, colour: str, tooltip: str) -> None:
        self._parts.append(
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{colour}" fill-opacity="0.7">'
            f"<title>{escape(tooltip)}</title></circle>"
        )

    def vertical_line(self, x: float, top: float, bottom: float, colour: str) -> None:
        self._parts.append(f'<path d="M{x:.1f} {top:.1f}V{bottom:.1f}" stroke="{colour}"/>')

    def text(self, x: float, y: float, text: str, anchor: str = "start", bold: bool = False) -> None:
        style = f'text-anchor="{anchor}"' + ' font-weight="bold"' * bold
        self._parts.append(f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>')

    def save(self, path: Path) -> None:
        path.write_text("\n".join([*self._parts, "</svg>\n"]), encoding="utf-8")
