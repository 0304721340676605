"""The curves of a run, from made-up logs."""

import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from onnxcl.training.fit.plot import draw

CURVES = {"loss": [(1, 2.0), (2, 1.0)], "val_loss": [(2, 1.5)]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "shown"), [("$x^$", "$x^$"), ("<模型>", "<模型>"), ("a\x07", "a\\x07")])
def test_a_title_and_the_name_of_a_metric_stay_text(name, shown):
    drawing = ElementTree.fromstring(draw({name: [(1, 0.5)]}, name, ".svg"))
    assert [text.text for text in drawing.iterfind(".//{*}text")].count(shown) == 2


@pytest.mark.parametrize("suffix", [".png", ".svg"])
def test_the_settings_of_a_program_neither_change_a_plot_nor_are_changed(suffix):
    plain = draw(CURVES, "net", suffix)
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black", "savefig.bbox": "tight"}):
        before = matplotlib.rcParams.copy()
        assert draw(CURVES, "net", suffix) == plain
        assert dict.__eq__(matplotlib.rcParams, before)  # reading the backend in the usual way would choose one


def test_plotting_needs_no_pyplot_and_so_no_window():
    program = f"import sys, {draw.__module__} as plot; plot.draw({CURVES}, '', '.png'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "matplotlib" in modules and "matplotlib.pyplot" not in modules
