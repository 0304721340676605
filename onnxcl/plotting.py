"""The look of every chart, and its rendering by matplotlib. That is slow to load, so import this module late."""

import io
import threading
import warnings
from collections.abc import Callable

import matplotlib.style
from matplotlib.figure import Figure

INK, FAINT, GRID = "#222222", "#666666", "#e4e4e4"
_PIXELS_PER_INCH = 96  # as in CSS
_STYLE = {
    "axes.edgecolor": FAINT,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.labelcolor": FAINT,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "figure.constrained_layout.w_pad": 0.08,
    "figure.titlesize": 12,
    "font.sans-serif": ["DejaVu Sans"],  # it comes with matplotlib, so the layout is the same everywhere
    "font.size": 9,
    "grid.color": GRID,
    "legend.frameon": False,
    "lines.markersize": 5,
    "savefig.dpi": 2 * _PIXELS_PER_INCH,
    "svg.fonttype": "none",  # text, and not outlines
    "text.color": INK,
    "text.parse_math": False,  # a name may hold dollar signs
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "ytick.left": False,
}
# matplotlib takes a style only through its global settings, so threads must not set and restore them at once.
_style_lock = threading.Lock()


def render(paint: Callable[[Figure], None], width: int, height: int, format: str) -> bytes:
    """A "png" or "svg" file of what `paint` draws, sized in pixels. A program's own style has no effect on it."""
    content = io.BytesIO()
    # With a salt, an SVG's ids repeat from run to run, and differ between the sizes that one page holds.
    salt = {"svg.hashsalt": f"{width}x{height}"}
    with _style_lock, matplotlib.style.context(["default", _STYLE, salt]), warnings.catch_warnings():
        if format == "svg":  # whose viewer has fonts of its own
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure((width / _PIXELS_PER_INCH, height / _PIXELS_PER_INCH), layout="constrained")
        paint(figure)
        figure.savefig(content, format=format, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return content.getvalue()
