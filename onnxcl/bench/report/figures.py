"""Two kinds of figure, at any width: rows of ratios on a logarithmic scale, and small panels of curves."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxcl.canvas import FAINT, GRID, INK, Canvas, Point, ticks

WIDE, NARROW = 840, 360
_MARGIN, _SIZE, _ROW = 12, 12, 22
_LETTER = 0.6  # of the size of a font: a little more than the mean width, since no font can be measured here
# Mostly Okabe and Ito's colours for the colour-blind, which show on white and on black.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#8a6fd1", "#56b4e9", "#a08b00", "#8c8c8c")
# Corners, turn and radius.
_SHAPES = (
    (16, 0, 4.6),
    (4, 45, 5.8),
    (3, -90, 6.2),
    (4, 0, 5.8),
    (3, 90, 6.2),
    (5, -90, 5.4),
    (3, 0, 6.2),
    (3, 180, 6.2),
)


class Row(NamedTuple):
    label: str
    values: Mapping[str, float]  # by series
    remark: str = ""  # in place of them
    is_total: bool = False


@dataclass(frozen=True)
class Figure:
    title: str
    note: str
    styles: Mapping[str, int]  # the number of each series' colour and shape

    def draw(self, width: int) -> Canvas:
        raise NotImplementedError

    def _begin(self, width: int, *, with_legend: bool) -> Canvas:
        """The canvas's height is how far the drawing has come."""
        canvas = Canvas(width, 8)
        _paragraph(canvas, self.title, 16, INK)
        _paragraph(canvas, self.note, _SIZE, FAINT)
        x = float(width)
        for name, style in self.styles.items() if with_legend else ():
            text = _fitted(name, width - 50)
            if x + (room := 30 + _width(text)) > width:
                x, canvas.height = _MARGIN, canvas.height + _ROW
            _mark(canvas, (x + 6, canvas.height - 4), style, name)
            canvas.texts.append(((x + 17, canvas.height), text, "l", _SIZE, INK))
            x += room
        return canvas


@dataclass(frozen=True)
class Ratios(Figure):
    sections: Mapping[str, Sequence[Row]]

    def draw(self, width: int) -> Canvas:
        rows = [row for section in self.sections.values() for row in section]
        is_stacked, is_single = width < 600, len(self.styles) == 1  # stacked: a label stands above its marks
        canvas = self._begin(width, with_legend=any(self.styles))
        shown = list(self.styles) if is_single or not is_stacked else []
        left = _MARGIN + (12 if is_stacked else min(300, max(_width(row.label) for row in rows)) + 22)
        right = width - _MARGIN - 12 - 44 * len(shown)
        columns = {name: right + 12 + 44 * (n + 1) for n, name in enumerate(shown)}
        values = [1, *(value for row in rows for value in row.values.values())]
        low, high = min(0.9, min(values) / 1.08), max(1.1, max(values) * 1.08)

        def place(ratio: float) -> float:
            return left + math.log(ratio / low) / math.log(high / low) * (right - left)

        levels = _levels(low, high, right - left)
        for heading, section in self.sections.items():
            canvas.height += 10
            _paragraph(canvas, heading, 13, INK)
            canvas.height += 17
            canvas.texts += [((place(x), canvas.height), f"{x:g}", "m", 11, INK if x == 1 else FAINT) for x in levels]
            for name, x in columns.items():
                if not is_single and any(name in row.values for row in section):
                    _mark(canvas, (x - 13, canvas.height - 4), self.styles[name], name)
            canvas.height += 5
            for row in section:
                top, height = canvas.height + 22 * is_stacked, 16 if is_stacked else _ROW
                y, canvas.height = top + height / 2, top + height
                if row.is_total:
                    canvas.lines.append(
                        ([(_MARGIN, top - 18 * is_stacked), (width - _MARGIN, top - 18 * is_stacked)], GRID, 1)
                    )
                label = _fitted(row.label, width - 2 * _MARGIN if is_stacked else 300)
                canvas.texts.append(((_MARGIN, top - 3 if is_stacked else y + 4), label, "l", _SIZE, INK))
                canvas.lines += [([(place(x), top), (place(x), top + height)], GRID, 1) for x in levels]
                canvas.lines += [
                    ([(left, y), (right, y)], GRID, 0.6),
                    ([(place(1), top), (place(1), top + height)], INK, 1.2),
                ]
                if not row.values:
                    canvas.texts.append(((width - _MARGIN, y + 4), row.remark, "r", _SIZE, FAINT))
                for n, (name, value) in enumerate(sorted(row.values.items(), key=lambda item: self.styles[item[0]])):
                    style = self.styles[name]
                    if is_single:
                        canvas.lines.append(([(place(1), y), (place(value), y)], _COLOURS[style % len(_COLOURS)], 3))
                    # A little apart in height, so that equal values do not hide each other.
                    nudge = (n - (len(row.values) - 1) / 2) * min(4, 9 / len(row.values))
                    _mark(canvas, (place(value), y + nudge), style, f"{row.label}: {name} {value:.2f}")
                    if name in columns:
                        text = f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"
                        canvas.texts.append(((columns[name], y + 4), text, "r", _SIZE, INK))
        canvas.height += _MARGIN
        return canvas


@dataclass(frozen=True)
class Curves(Figure):
    panels: Mapping[tuple[str, str], Mapping[str, Mapping[int, float]]]  # by heading and subheading, series and batch

    def draw(self, width: int) -> Canvas:
        canvas = self._begin(width, with_legend=True)
        across = min(max(1, width // 270), 2 if len(self.panels) in (1, 2, 4) else 3)
        for n, (headings, series) in enumerate(self.panels.items()):
            self._panel(
                canvas,
                (n % across * width / across, canvas.height + n // across * 230),
                width / across,
                headings,
                series,
            )
        canvas.height += math.ceil(len(self.panels) / across) * 230 + 6
        return canvas

    def _panel(
        self,
        canvas: Canvas,
        corner: Point,
        width: float,
        headings: tuple[str, str],
        series: Mapping[str, Mapping[int, float]],
    ) -> None:
        left, right, top, bottom = corner[0] + 56, corner[0] + width - 16, corner[1] + 60, corner[1] + 194
        batches = sorted({batch for points in series.values() for batch in points})
        levels = ticks(0, max(value for points in series.values() for value in points.values()))

        def place(batch: int, value: float) -> Point:
            across = math.log(batch / batches[0]) / math.log(batches[-1] / batches[0])
            return left + 12 + across * (right - left - 24), bottom - value / levels[-1] * (bottom - top)

        for text, y, size, colour in zip(headings, (30, 46), (13, 11), (INK, FAINT), strict=True):
            canvas.texts.append(
                ((corner[0] + _MARGIN, corner[1] + y), _fitted(text, width - 20, size), "l", size, colour)
            )
        for level in levels:
            height = place(batches[0], level)[1]
            canvas.lines.append(([(left, height), (right, height)], GRID if level else FAINT, 1))
            text = f"{level / 1e6:g}M" if level >= 1e6 else f"{level / 1e3:g}k" if level >= 1e3 else f"{level:.6g}"
            canvas.texts.append(((left - 6, height + 4), text, "r", 11, FAINT))
        free = -math.inf
        for batch in batches:
            if (x := place(batch, 0)[0]) - _width(str(batch)) / 2 > free:
                canvas.texts.append(((x, bottom + 16), str(batch), "m", 11, FAINT))
                free = x + _width(str(batch)) / 2 + 4
        canvas.texts.append((((left + right) / 2, bottom + 31), "batch size", "m", 11, FAINT))
        for name, points in reversed(list(series.items())):  # ours on top
            style, ordered = self.styles[name], sorted(points.items())
            canvas.lines.append(([place(*point) for point in ordered], _COLOURS[style % len(_COLOURS)], 2))
            for batch, value in ordered:
                _mark(canvas, place(batch, value), style, f"{name}, batch {batch}: {value:,.1f} a second")


def _levels(low: float, high: float, room: float) -> list[float]:
    """Round ratios that leave room for their labels, the rounder ones first."""
    powers = [10.0**n for n in sorted(range(-9, 10), key=abs)]
    wanted = [step * power for step in (1, 2, 5, 3) for power in powers] + [1.5, 0.7, 1.2, 0.8, 1.1, 0.9, 1.3, 1.4, 0.6]
    levels: list[float] = []
    for level in (x for x in wanted if low <= x <= high):
        if all(abs(math.log(level / other)) / math.log(high / low) * room >= 36 for other in levels):
            levels.append(level)
    return levels


def _mark(canvas: Canvas, at: Point, style: int, tip: str) -> None:
    corners, turn, radius = _SHAPES[style % len(_SHAPES)]
    angles = [math.radians(turn + 360 * n / corners) for n in range(corners)]
    points = [(at[0] + radius * math.cos(angle), at[1] + radius * math.sin(angle)) for angle in angles]
    canvas.shapes.append((points, _COLOURS[style % len(_COLOURS)], tip))


def _paragraph(canvas: Canvas, text: str, size: int, colour: str) -> None:
    for line in textwrap.wrap(text, int((canvas.width - 2 * _MARGIN) / (size * _LETTER))):
        canvas.height += size + 5
        canvas.texts.append(((_MARGIN, canvas.height), line, "l", size, colour))


def _width(text: str, size: int = _SIZE) -> float:
    return len(text) * size * _LETTER


def _fitted(text: str, room: float, size: int = _SIZE) -> str:
    """Without its middle, since both ends of a path tell something."""
    most = int(room / (size * _LETTER))
    return text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 - most + 1 :]}"
