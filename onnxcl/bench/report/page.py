"""One page of HTML that needs no other file, no network and no script."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from onnxcl.bench.report import text
from onnxcl.bench.report.charts import charts
from onnxcl.bench.report.figures import NARROW, WIDE, Chart
from onnxcl.bench.results import NOT_SUBMITTED, Results
from onnxcl.plotting import FAINT, GRID, INK


def page(runs: Sequence[Results]) -> bytes:
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    html = environment.from_string(source).render(
        # A chart that merely shrank would be unreadable on a telephone, so each is laid out twice.
        charts=[(chart.title, _inline(chart, WIDE), _inline(chart, NARROW)) for chart in charts(runs).values()],
        runs=[(run, _devices(run), list(map(text.loadgen_line, run.loadgen))) for run in runs],
        not_submitted=NOT_SUBMITTED,
        ink=INK,
        faint=FAINT,
        grid=GRID,
    )
    return html.encode(errors="backslashreplace")


def _inline(chart: Chart, width: int) -> str:
    """The chart's element, without the XML declaration and the doctype that a file has."""
    svg = chart.svg(width).decode()
    return svg[svg.index("<svg") :]


def _devices(run: Results) -> list[dict[str, Any]]:
    found = []
    for name, hardware in run.devices.items():
        part = run.on_device(name)
        found.append(
            {
                "name": name,
                "hardware": {key.replace("_", " "): value for key, value in hardware.items() if key != "label"},
                "tables": list(text.tables(part.cases)),
                "summaries": list(text.summaries(part)),
                "problems": list(text.problems(part.cases)),
                "setups": list(text.contestants(part.cases)),
            }
        )
    return found
