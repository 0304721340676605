"""One cell in a process of its own, so that a crash, a hang or a leak ends with it."""

import signal
from dataclasses import replace

from onnxcl.bench.catalogue import job_of
from onnxcl.bench.matrix.file import Cell
from onnxcl.bench.results import Case, parse_results
from onnxcl.bench.suite import Settings, run_suite
from onnxcl.child import Child, Crashed, Hung
from onnxcl.converters.settings import Settings as ConversionSettings
from onnxcl.converters.settings import current_settings, exporting_with

_LAST_WORDS = 300  # characters


def run_cell(cell: Cell) -> tuple[Case, dict[str, str]]:
    """Its case, which holds the failure if there was one, and the versions of the libraries that it used."""
    with Child(keeps_log=True) as child:
        try:
            results = parse_results(child.call(_measure, cell, current_settings(), timeout=cell.time_limit))
        except (Crashed, Hung) as error:
            failure = f"Its process {_fate(error, cell)}."
            if lines := child.log().splitlines():
                failure += f" Its last words: {lines[-1][-_LAST_WORDS:]}"
            case = Case(cell.model, cell.batch, cell.precision, failure=failure, job=job_of(cell.model), off=cell.off)
            return case, {}
        child.finish()
    return replace(results.cases[0], model=cell.model), dict(results.versions)


def _fate(error: Crashed | Hung, cell: Cell) -> str:
    if isinstance(error, Hung):
        return f"passed the time_limit of {cell.time_limit:g} s"
    if error.signal is not None:
        return f"was ended by signal {error.signal.value} ({signal.strsignal(error.signal)})"
    return f"ended with status {error.status}"


def _measure(cell: Cell, conversion: ConversionSettings) -> bytes:
    settings = Settings(
        [cell.source], [cell.batch], [cell.precision], cell.peers, cell.threads, cell.seconds, [cell.off]
    )
    with exporting_with(conversion):
        [results] = run_suite(settings, cell.device)
    return results.to_json().encode()
