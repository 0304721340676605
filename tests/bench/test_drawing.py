"""The charts and the page, from made-up times."""

import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from onnxcl.bench.report.charts import charts
from onnxcl.bench.report.figures import NARROW, WIDE, Row
from onnxcl.bench.report.page import page
from onnxcl.bench.results import Case, Entry
from onnxcl.plotting import INK
from tests.bench.made_up import case, results, timed

RUN = results(
    case("net", 1, onnxcl=timed(1), onnxruntime=timed(4)),
    case("net", 8, onnxcl=timed(4), onnxruntime=timed(2)),
    case("one-node", onnxcl=timed(3), onnxruntime=timed(3)),
    case("wrong", onnxcl=Entry("mismatch"), onnxruntime=timed(2)),
    case(
        "net", off=("fusion",), onnxcl=timed(2, plan="a", arena_bytes=10), onnxcl_off=timed(3, plan="b", arena_bytes=40)
    ),
    case("net", off=("tuning",), onnxcl=timed(2, plan="a"), onnxcl_off=timed(3, plan="a")),
)


def texts_of(svg):
    return [text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_each_chart_holds_what_was_measured():
    found = charts([RUN])
    assert found["ratios-inference"].sections["fp32 on abacus"][3:] == [
        Row("wrong, batch 1", {}, "mismatch"),
        Row("geometric mean of 2", {"onnxruntime": pytest.approx(2**0.5)}, is_total=True),
    ]
    [[fusion, tuning]] = found["optimisations"].sections.values()
    assert (fusion[:2], tuning) == (("fusion", {"": 1.5}), Row("tuning", {}, "no effect"))
    assert [row[:2] for row in found["memory"].sections["net, batch 1, fp32 on abacus"]] == [("fusion", {"": 4})]
    assert found["scaling"].panels == {
        ("net, fp32", "abacus"): {"onnxcl": {1: 1000, 8: 2000}, "onnxruntime": {1: 250, 8: 4000}}
    }


@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_a_ratio_lies_at_its_logarithm_from_the_line_at_one(width):
    drawing = ElementTree.fromstring(charts([RUN])["ratios-inference"].svg(width))
    orange = [mark for mark in drawing.iterfind(".//{*}g[@clip-path]/{*}use") if "#e69f00" in mark.get("style")]
    [one] = {path.get("d").split()[1] for path in drawing.iterfind(".//{*}path") if INK in path.get("style", "")}
    at_four, at_half, at_one, at_mean = (float(mark.get("x")) - float(one) for mark in orange)
    assert at_four > 0
    assert [at_half, at_one, at_mean] == pytest.approx([-at_four / 2, 0, at_four / 4], abs=1e-3)
    assert drawing.get("width") == f"{width * 3 // 4}pt"


def test_several_files_make_one_chart_of_each_kind(command):
    Path("a.json").write_text(RUN.to_json())
    Path("b.json").write_text(results(case("net", onnxcl=timed(1), jax=timed(7))).to_json())
    assert command("--results a.json --results b.json --svg out/charts")[0] == 0
    drawn = {path.stem: texts_of(path.read_bytes()) for path in Path("out/charts").iterdir()}
    assert set(drawn) == {"ratios-inference", "optimisations", "memory", "scaling"}
    assert {"net, batch 1", "onnxruntime", "4.00", "jax", "7.00"} <= set(drawn["ratios-inference"])


def test_no_name_becomes_markup_and_the_page_refers_to_nothing_outside():
    name = '"><b>R&D</b>$^$\x07'
    cases = [case(name, n, name, onnxcl=timed(1), **{name: timed(2)}) for n in (1, 2)]
    cases += [case(name, off=(name,), onnxcl=timed(1), onnxcl_off=timed(2)), Case(name, 1, name, failure=name)]
    run = results(*cases, device=name, **{name: name})
    tags, links = set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            links.extend(value for key, value in attributes if key.endswith(("href", "src")))

    Reader().feed(text := page([run]).decode())
    assert "svg" in tags
    assert not tags & {"b", "script", "link", "img"}
    assert all(link.startswith("#") for link in [*links, *re.findall(r"url\((.*?)\)", text)])
    for chart in charts([run]).values():
        assert any("<b>R&D</b>$^$\\x07" in text for text in texts_of(chart.svg(WIDE)))
