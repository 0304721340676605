"""The curves of a run, as SVG or PNG: a panel for each measure, with training and validation side by side."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from onnxcl.canvas import FAINT, GRID, INK, Canvas, Point, ticks
from onnxcl.errors import InputError

SUFFIXES = (".png", ".svg")
_WIDTH, _HEIGHT, _COLUMNS = 440, 320, 3  # of panels
_COLOURS = {"training": "#1f6fb5", "validation": "#e07b00"}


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
    canvas = Canvas(_WIDTH * min(len(panels), _COLUMNS), top + _HEIGHT * math.ceil(len(panels) / _COLUMNS))
    if title:
        canvas.texts.append(((canvas.width / 2, 26), title, "m", 16, INK))
    for n, (name, series) in enumerate(panels.items()):
        _panel(canvas, (_WIDTH * (n % _COLUMNS), top + _HEIGHT * (n // _COLUMNS)), name, series)
    return canvas.svg() if suffix == ".svg" else canvas.png()


def _panel(canvas: Canvas, corner: Point, name: str, series: Mapping[str, Sequence[Point]]) -> None:
    left, right, top, bottom = corner[0] + 60, corner[0] + _WIDTH - 20, corner[1] + 62, corner[1] + _HEIGHT - 48
    epochs, values = zip(*(point for points in series.values() for point in points), strict=True)
    first, last = min(epochs), max(epochs)
    levels = ticks(min(values), max(values))

    def place(epoch: float, value: float) -> Point:
        across = (epoch - first) / (last - first) if last > first else 0.5
        up = (value - levels[0]) / (levels[-1] - levels[0])
        return left + 8 + across * (right - left - 16), bottom - up * (bottom - top)

    for level in levels:
        y = place(first, level)[1]
        canvas.lines.append(([(left, y), (right, y)], FAINT if level == levels[0] else GRID, 1))
        canvas.texts.append(((left - 7, y + 4), f"{level:.6g}", "r", 11, FAINT))
    for epoch in ticks(first, last) if last - first > 10 else range(int(first), int(last) + 1):
        if first <= epoch <= last and epoch == int(epoch):
            x = place(epoch, levels[0])[0]
            canvas.lines.append(([(x, bottom), (x, bottom + 4)], FAINT, 1))
            canvas.texts.append(((x, bottom + 17), f"{epoch:.0f}", "m", 11, FAINT))
    canvas.texts.append((((left + right) / 2, bottom + 35), "epoch", "m", 12, FAINT))
    canvas.texts.append(((left, top - 36), name.replace("_", " "), "l", 14, INK))
    for n, (kind, points) in enumerate(series.items()):
        colour, placed, x = _COLOURS[kind], [place(*point) for point in points], left + 150 * n
        canvas.lines += [(placed, colour, 2), ([(x, top - 19), (x + 16, top - 19)], colour, 2)]
        canvas.dots += [(point, colour) for point in placed if len(placed) <= 30]
        canvas.texts.append(((x + 22, top - 15), f"{kind} {points[-1][1]:.4g}", "l", 12, INK))
