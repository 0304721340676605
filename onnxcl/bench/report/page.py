"""One page of HTML that needs no other file, no network and no script."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

import jinja2

from onnxcl.bench.report import text as report
from onnxcl.bench.report.charts import charts
from onnxcl.bench.report.figures import NARROW, WIDE
from onnxcl.bench.results import NOT_SUBMITTED, Results
from onnxcl.canvas import FAINT, GRID, INK


def page(runs: Sequence[Results]) -> bytes:
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined).from_string(
        source
    )
    # A chart that merely shrank would be unreadable on a telephone, so each is laid out twice.
    drawn = [(x.title, x.draw(WIDE).svg().decode(), x.draw(NARROW).svg().decode()) for x in charts(runs).values()]
    text = template.render(
        charts=drawn,
        runs=[(run, _devices(run), list(map(report.loadgen_line, run.loadgen))) for run in runs],
        not_submitted=NOT_SUBMITTED,
        ink=INK,
        faint=FAINT,
        grid=GRID,
    )
    return text.encode(errors="backslashreplace")


def _devices(run: Results) -> list[dict[str, Any]]:
    found = []
    for name, hardware in run.devices.items():
        part = replace(run, cases=tuple(case for case in run.cases if run.device_of(case) == name))
        found.append(
            {
                "name": name,
                "hardware": {key.replace("_", " "): value for key, value in hardware.items() if key != "label"},
                "tables": list(report.tables(part.cases)),
                "summaries": list(report.summaries(part)),
                "problems": list(report.problems(part.cases)),
                "setups": list(report.contestants(part.cases)),
            }
        )
    return found
