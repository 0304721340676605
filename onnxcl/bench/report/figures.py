"""Two kinds of chart, at any width: rows of ratios on a logarithmic scale, and small panels of curves."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FixedLocator, Locator, LogLocator, MaxNLocator, NullLocator

from onnxcl.errors import one_line
from onnxcl.plotting import FAINT, GRID, INK, render

# Sizes are in pixels.
WIDE, NARROW = 840, 360
_LINE, _LETTER, _TITLE_LETTER = 17, 7.5, 9.5  # the height of a line of text, and generous widths of a letter
_LEGEND_COLUMN, _PANEL_WIDTH, _PANEL_HEIGHT = 150, 270, 240
# Mostly Okabe and Ito's colours for the colour-blind, which show on white and on black.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#8a6fd1", "#56b4e9", "#a08b00", "#8c8c8c")
_MARKERS = "os^Dvp><"


class Row(NamedTuple):
    label: str
    values: Mapping[str, float]  # by series
    remark: str = ""  # shown if there are no values
    is_total: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    styles: Mapping[str, int]  # the number of each series' colour and marker. A series named "" has no legend

    def svg(self, width: int) -> bytes:
        title, note = _wrapped(self.title, width, _TITLE_LETTER), _wrapped(self.note, width)
        names, columns = [name for name in self.styles if name], width // _LEGEND_COLUMN
        header_lines = _count_lines(title) + _count_lines(note) + math.ceil(len(names) / columns) + 2

        def paint(figure: Figure) -> None:
            figure.suptitle(title, x=0.01, ha="left")
            body = figure.add_subfigure(figure.add_gridspec()[0])
            self._paint(body, width)
            handles = [Line2D([], [], **self._style(name)) for name in names]
            labels = [one_line(name) for name in names]
            legend = body.legend(handles, labels, title=note, loc="outside upper left", alignment="left", ncols=columns)
            legend.get_title().set_color(FAINT)

        return render(paint, width, header_lines * _LINE + self._height(width), "svg")

    def _style(self, series: str) -> dict[str, Any]:
        number = self.styles[series]
        return {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}

    def _height(self, width: int) -> int:
        raise NotImplementedError

    def _paint(self, body: SubFigure, width: int) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Ratios(Chart):
    sections: Mapping[str, Sequence[Row]]  # by heading

    def _height(self, width: int) -> int:
        rows = sum(_row_lines(row, width) for section in self.sections.values() for row in section)
        headings = sum(_count_lines(_wrapped(heading, width / 2)) + 2 for heading in self.sections)
        return round((rows + headings) * _LINE)

    def _paint(self, body: SubFigure, width: int) -> None:
        heights = [sum(_row_lines(row, width) for row in rows) for rows in self.sections.values()]
        grid = body.add_gridspec(len(heights), height_ratios=heights, hspace=0)
        ratios = [1, *(value for rows in self.sections.values() for row in rows for value in row.values.values())]
        low, high = min(ratios) / 1.15, max(ratios) * 1.15
        for number, (heading, rows) in enumerate(self.sections.items()):
            axes = body.add_subplot(grid[number], title=_wrapped(heading, width / 2), xscale="log", xlim=(low, high))
            axes.xaxis.set(major_locator=_ratio_ticks(high / low, width), minor_locator=NullLocator())
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.grid(True)
            axes.yaxis.grid(False)
            axes.axvline(1, color=INK, linewidth=1)
            self._paint_rows(axes, rows, width)

    def _paint_rows(self, axes: Axes, rows: Sequence[Row], width: int) -> None:
        """The vertical axis counts lines of text from the top. Each value has a line, with its figure at the right."""
        top, middles = 0.0, []
        for row in rows:
            middle = top + _row_lines(row, width) / 2
            axes.axhline(top, color=FAINT if row.is_total else GRID, linewidth=0.6)
            for number, name in enumerate(sorted(row.values, key=lambda name: self.styles[name])):
                y, value = middle + number - (len(row.values) - 1) / 2, row.values[name]
                axes.plot([1, value], [y, y], markevery=[1], **self._style(name))
                axes.text(1.02, y, f"{value:.2f}", va="center", transform=axes.get_yaxis_transform())
            if not row.values:
                axes.text(1.02, middle, row.remark, va="center", color=FAINT, transform=axes.get_yaxis_transform())
            middles.append(middle)
            top += _row_lines(row, width)
        axes.set_yticks(middles, [_row_label(row, width) for row in rows], color=INK)
        axes.set_ylim(top, 0)


@dataclass(frozen=True)
class Curves(Chart):
    panels: Mapping[tuple[str, str], Mapping[str, Mapping[int, float]]]  # by heading and subheading, series and batch

    def _grid(self, width: int) -> tuple[int, int]:
        """Rows and columns. Four panels make a square."""
        columns = min(width // _PANEL_WIDTH, 2 if len(self.panels) in (1, 2, 4) else 3)
        return math.ceil(len(self.panels) / columns), columns

    def _height(self, width: int) -> int:
        rows, _ = self._grid(width)
        return rows * _PANEL_HEIGHT

    def _paint(self, body: SubFigure, width: int) -> None:
        rows, columns = self._grid(width)
        for number, (headings, series) in enumerate(self.panels.items(), 1):
            title = "\n".join(_wrapped(heading, 0.85 * width / columns) for heading in headings)
            axes = body.add_subplot(rows, columns, number, title=title, xlabel="batch size", xscale="log")
            for name, rates in reversed(list(series.items())):  # ours on top
                axes.plot(sorted(rates), [rates[batch] for batch in sorted(rates)], **self._style(name))
            batches = sorted({batch for rates in series.values() for batch in rates})
            axes.xaxis.set(major_locator=FixedLocator(batches, nbins=8), minor_locator=NullLocator())
            axes.xaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
            axes.set_ylim(bottom=0)


def _ratio_ticks(span: float, width: int) -> Locator:
    """Round ratios that leave room for their labels. `span` is the axis's highest ratio over its lowest."""
    if span < 4:
        return MaxNLocator(width // 100, steps=[1, 2, 5, 10])
    return LogLocator(subs=(1, 2, 5) if span < width / 10 else (1,))


def _row_label(row: Row, width: int) -> str:
    return _wrapped(row.label, 0.38 * width)


def _row_lines(row: Row, width: int) -> float:
    return max(len(row.values), _count_lines(_row_label(row, width))) + 0.4


def _wrapped(text: str, room: float, letter: float = _LETTER) -> str:
    return textwrap.fill(one_line(text), int(room / letter))


def _count_lines(text: str) -> int:
    return text.count("\n") + 1
