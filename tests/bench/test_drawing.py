"""The charts and the page, from made-up times."""

import statistics
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from onnxcl.bench.report.charts import charts
from onnxcl.bench.report.figures import NARROW, WIDE, Row
from onnxcl.bench.report.page import page
from onnxcl.bench.results import Case, Entry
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
    canvas = charts([RUN])["ratios-inference"].draw(width)
    [one] = {points[0][0] for points, _, stroke in canvas.lines if stroke == 1.2}
    at = {tip[-4:]: statistics.mean(x for x, _ in points) - one for points, _, tip in canvas.shapes}
    assert at["1.00"] == pytest.approx(0, abs=1e-6)
    assert at["4.00"] == pytest.approx(-2 * at["0.50"])
    assert at["4.00"] > 0
    assert all(0 <= x <= width and 0 <= y <= canvas.height for points, *_ in canvas.shapes for x, y in points)


def test_several_files_make_one_chart_of_each_kind(command):
    Path("a.json").write_text(RUN.to_json())
    Path("b.json").write_text(results(case("net", onnxcl=timed(1), jax=timed(7))).to_json())
    assert command("--results a.json --results b.json --svg out/charts")[0] == 0
    drawn = {path.stem: "|".join(ElementTree.parse(path).getroot().itertext()) for path in Path("out/charts").iterdir()}
    assert set(drawn) == {"ratios-inference", "optimisations", "memory", "scaling"}
    assert "net, batch 1: onnxruntime 4.00" in drawn["ratios-inference"]
    assert "net, batch 1: jax 7.00" in drawn["ratios-inference"]


def test_no_name_becomes_markup_and_the_page_refers_to_nothing_outside():
    name = '"><b>R&D</b>\x07'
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
    assert links == ["#run-1"]
    assert "url(" not in text
    for figure in charts([run]).values():
        assert "<b>R&D</b>\\x07" in "".join(ElementTree.fromstring(figure.draw(WIDE).svg()).itertext())
