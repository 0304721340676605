"""The curves of a run, as SVG or PNG: a panel for each metric, with its training and validation values."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from onnxcl.errors import InputError, one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Curve: TypeAlias = Sequence[tuple[int, float]]  # epochs and values

SUFFIXES = (".png", ".svg")
_PANEL_WIDTH, _PANEL_HEIGHT, _MOST_COLUMNS = 440, 320, 3
_MOST_DOTS = 30  # on a curve, since more would hide it
_COLOURS = {"training": "#1f6fb5", "validation": "#e07b00"}


def draw(curves: Mapping[str, Curve], title: str, suffix: str) -> bytes:
    """The content of the file. `curves` has the names of the logs, such as "loss" and "val_loss"."""
    from onnxcl.plotting import render

    if suffix not in SUFFIXES:
        raise InputError(f"A plot cannot be written as '{suffix}'. Name a .png or .svg file.")
    panels: dict[str, dict[str, Curve]] = {}
    for name in sorted(curves, key=lambda name: name != "loss"):  # the loss comes first
        if curves[name]:
            kind = "validation" if name.startswith("val_") else "training"
            panels.setdefault(name.removeprefix("val_"), {})[kind] = curves[name]
    if not panels:
        raise InputError("There is nothing to plot: no epoch has ended.")
    columns = min(len(panels), _MOST_COLUMNS)
    rows = math.ceil(len(panels) / columns)

    def paint(figure: "Figure") -> None:
        if title:
            figure.suptitle(one_line(title))
        for number, (metric, series) in enumerate(panels.items(), 1):
            _panel(figure.add_subplot(rows, columns, number), metric, series)

    return render(paint, columns * _PANEL_WIDTH, rows * _PANEL_HEIGHT, suffix.removeprefix("."))


def _panel(axes: "Axes", metric: str, series: Mapping[str, Curve]) -> None:
    for kind, curve in series.items():
        epochs, values = zip(*curve, strict=True)
        marker = "o" if len(curve) <= _MOST_DOTS else ""
        axes.plot(epochs, values, color=_COLOURS[kind], marker=marker, label=f"{kind} {values[-1]:.4g}")
    axes.set(title=one_line(metric.replace("_", " ")), xlabel="epoch")
    axes.locator_params("x", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
    axes.ticklabel_format(useOffset=False)
    axes.legend(loc="best")
