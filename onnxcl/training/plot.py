"""The curves of a run, as SVG or PNG: a panel for each measure, with training and validation side by side."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias
from xml.sax.saxutils import escape

from PIL import Image, ImageDraw, ImageFont

from onnxcl.errors import InputError

Point: TypeAlias = tuple[float, float]

SUFFIXES = (".png", ".svg")
_WIDTH, _HEIGHT, _COLUMNS = 440, 320, 3  # of panels
_INK, _FAINT, _GRID = "#222222", "#666666", "#e4e4e4"
_COLOURS = {"training": "#1f6fb5", "validation": "#e07b00"}


@dataclass
class _Canvas:
    width: int
    height: int
    lines: list[tuple[Sequence[Point], str, float]] = field(default_factory=list)  # with colour and width
    dots: list[tuple[Point, str]] = field(default_factory=list)
    texts: list[tuple[Point, str, str, int, str]] = field(default_factory=list)  # with anchor, size and colour

    def svg(self) -> bytes:
        anchors = {"l": "start", "m": "middle", "r": "end"}
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{self.width}" height="{self.height}" '
            f'viewBox="0 0 {self.width} {self.height}" font-family="sans-serif" stroke-linejoin="round">',
            '<rect width="100%" height="100%" fill="white"/>',
        ]
        for points, colour, width in self.lines:
            listed = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
            parts.append(f'<polyline points="{listed}" fill="none" stroke="{colour}" stroke-width="{width}"/>')
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for (x, y), colour in self.dots]
        parts += [
            f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchors[anchor]}" font-size="{size}" fill="{colour}">'
            f"{escape(text)}</text>"
            for (x, y), text, anchor, size, colour in self.texts
        ]
        return "\n".join([*parts, "</svg>\n"]).encode()

    def png(self) -> bytes:
        zoom = 4  # Pillow's lines have hard edges, so they are drawn large and then reduced
        image = Image.new("RGB", (self.width * zoom, self.height * zoom), "white")
        pen = ImageDraw.Draw(image)
        for points, colour, width in self.lines:
            pen.line([(x * zoom, y * zoom) for x, y in points], colour, round(width * zoom), "curve")
        for (x, y), colour in self.dots:
            pen.circle((x * zoom, y * zoom), 3 * zoom, colour)
        for (x, y), text, anchor, size, colour in self.texts:
            pen.text((x * zoom, y * zoom), text, colour, ImageFont.load_default(size * zoom), f"{anchor}s")
        image.reduce(2).save(content := io.BytesIO(), "PNG")
        return content.getvalue()


def draw(curves: Mapping[str, Sequence[Point]], title: str, suffix: str) -> bytes:
    """`curves` gives each log's epochs and values."""
    if suffix not in SUFFIXES:
        raise InputError(f"A plot cannot be written as '{suffix}'. Name a .png or .svg file.")
    panels: dict[str, dict[str, Sequence[Point]]] = {}
    for name, points in sorted(curves.items(), key=lambda item: item[0] != "loss"):
        if points:
            kind = "validation" if name.startswith("val_") else "training"
            panels.setdefault(name.removeprefix("val_"), {})[kind] = points
    if not panels:
        raise InputError("There is nothing to plot: no epoch has ended.")
    top = 32 if title else 0
    canvas = _Canvas(_WIDTH * min(len(panels), _COLUMNS), top + _HEIGHT * math.ceil(len(panels) / _COLUMNS))
    if title:
        canvas.texts.append(((canvas.width / 2, 26), title, "m", 16, _INK))
    for n, (name, series) in enumerate(panels.items()):
        _panel(canvas, (_WIDTH * (n % _COLUMNS), top + _HEIGHT * (n // _COLUMNS)), name, series)
    return canvas.svg() if suffix == ".svg" else canvas.png()


def _panel(canvas: _Canvas, corner: Point, name: str, series: Mapping[str, Sequence[Point]]) -> None:
    left, right, top, bottom = corner[0] + 60, corner[0] + _WIDTH - 20, corner[1] + 62, corner[1] + _HEIGHT - 48
    epochs, values = zip(*(point for points in series.values() for point in points), strict=True)
    first, last = min(epochs), max(epochs)
    levels = _ticks(min(values), max(values))

    def place(epoch: float, value: float) -> Point:
        across = (epoch - first) / (last - first) if last > first else 0.5
        up = (value - levels[0]) / (levels[-1] - levels[0])
        return left + 8 + across * (right - left - 16), bottom - up * (bottom - top)

    for level in levels:
        y = place(first, level)[1]
        canvas.lines.append(([(left, y), (right, y)], _FAINT if level == levels[0] else _GRID, 1))
        canvas.texts.append(((left - 7, y + 4), f"{level:.6g}", "r", 11, _FAINT))
    for epoch in _ticks(first, last) if last - first > 10 else range(int(first), int(last) + 1):
        if first <= epoch <= last and epoch == int(epoch):
            x = place(epoch, levels[0])[0]
            canvas.lines.append(([(x, bottom), (x, bottom + 4)], _FAINT, 1))
            canvas.texts.append(((x, bottom + 17), f"{epoch:.0f}", "m", 11, _FAINT))
    canvas.texts.append((((left + right) / 2, bottom + 35), "epoch", "m", 12, _FAINT))
    canvas.texts.append(((left, top - 36), name.replace("_", " "), "l", 14, _INK))
    for n, (kind, points) in enumerate(series.items()):
        colour, placed, x = _COLOURS[kind], [place(*point) for point in points], left + 150 * n
        canvas.lines += [(placed, colour, 2), ([(x, top - 19), (x + 16, top - 19)], colour, 2)]
        canvas.dots += [(point, colour) for point in placed if len(placed) <= 30]
        canvas.texts.append(((x + 22, top - 15), f"{kind} {points[-1][1]:.4g}", "l", 12, _INK))


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers that enclose the range."""
    if high - low <= 1e-5 * abs(high):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 6 >= high - low)
    return [n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
