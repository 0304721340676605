"""`onnxcl bench`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onnxcl.cli import options
from onnxcl.cli.terminal import FAILURE, MISMATCH, notify, show, show_json
from onnxcl.cli.train import parse_size
from onnxcl.errors import InputError

if TYPE_CHECKING:
    from onnxcl.bench.results import Results
    from onnxcl.bench.suite import Settings

Models = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODEL]...", help="Built-in cases, .onnx or Keras files. [default: the networks]"),
]
Batches = Annotated[
    list[int] | None, typer.Option("--batch", metavar="N", help="Repeatable. [default: the model's own, or else 1]")
]
Precisions = Annotated[
    list[str] | None,
    typer.Option("--precision", metavar="NAME", help="fp32, tf32 or fp16. Repeatable. [default: fp32]"),
]
Peers = Annotated[
    list[str] | None,
    typer.Option(
        "--peer",
        metavar="NAME",
        help="onnxruntime, pytorch, pytorch-eager, tensorflow, openvino, jax or tinygrad. Repeatable. "
        "[default: the strongest for the device]",
    ),
]
Seconds = Annotated[
    float | None,
    typer.Option("--seconds", metavar="S", help="Time spent timing each case. [default: 3, or 10 for LoadGen]"),
]
Startup = Annotated[
    bool, typer.Option("--startup", help="Measure the time to a first result, and peak memory, in new processes.")
]
Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the results as JSON.")]


# The options that choose a mode, the strongest first, each with the others that it takes.
_OUTPUTS = ("as_json", "output", "html", "svg")
_CASES = ("models", "batches", "device", "threads", "precisions", *_OUTPUTS)
_MODES = {
    "compare": ("tolerance", "as_json"),
    "results": ("html", "svg"),
    "matrix": _OUTPUTS,
    "accuracy": (*_CASES, "mlperf", "qps", "logs", "preprocess", "crop", "image_size"),
    "mlperf": (*_CASES, "seconds", "qps", "latency_ms", "logs"),
    "startup": (*_CASES, "peers", "seconds"),
    "": (*_CASES, "peers", "seconds", "off"),
}


def _option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text)


def bench(
    context: typer.Context,
    models: Models = None,
    batches: Batches = None,
    device: options.Device = None,
    threads: options.Threads = None,
    precisions: Precisions = None,
    peers: Peers = None,
    seconds: Seconds = None,
    off: Annotated[
        list[str] | None,
        _option(
            "--off",
            "NAME",
            "Also time onnxcl without fusion, layout, folding, winograd, relays, bundles, tuning or memory-reuse. "
            "Repeatable.",
        ),
    ] = None,
    startup: Startup = False,
    matrix: Annotated[
        Path | None, _option("--matrix", "FILE", "Run or resume the cases of a TOML file, a process each.")
    ] = None,
    mlperf: Annotated[
        list[str] | None,
        _option(
            "--mlperf", "SCENARIO", "Run under MLCommons' LoadGen: SingleStream, Offline, Server or all. Repeatable."
        ),
    ] = None,
    qps: Annotated[float | None, _option("--qps", "N", "LoadGen: Server's rate. [default: one that holds]")] = None,
    latency_ms: Annotated[
        float | None, _option("--latency-ms", "MS", "LoadGen: Server's bound. [default: 100, or ten calls]")
    ] = None,
    logs: Annotated[Path | None, _option("--logs", "FOLDER", "LoadGen: keep its own files here.")] = None,
    accuracy: Annotated[
        Path | None, _option("--accuracy", "DATA", "Score a classifier on labelled data, in LoadGen's accuracy mode.")
    ] = None,
    preprocess: options.Preprocess = None,
    crop: options.Crop = None,
    image_size: Annotated[
        str | None, _option("--image-size", "HEIGHT,WIDTH", "Of the data, if the model leaves it open.")
    ] = None,
    as_json: options.Json = False,
    output: Output = None,
    html: Annotated[Path | None, _option("--html", "FILE", "Write a report with charts, as one page.")] = None,
    svg: Annotated[Path | None, _option("--svg", "FOLDER", "Write each chart as an SVG file.")] = None,
    results: Annotated[
        list[Path] | None, _option("--results", "FILE", "Report on stored results instead of measuring. Repeatable.")
    ] = None,
    compare: Annotated[
        tuple[Path, Path] | None, _option("--compare", "OLD NEW", "Compare stored results; exit 1 on a regression.")
    ] = None,
    tolerance: Annotated[
        float | None, _option("--tolerance", "PERCENT", "Comparing: the least change that counts. [default: 5]")
    ] = None,
) -> None:
    """Measure onnxcl beside other runtimes, after checking that they agree."""
    from onnxcl.bench.matrix.file import read_matrix
    from onnxcl.bench.report.text import report
    from onnxcl.bench.results import read_results
    from onnxcl.bench.suite import Settings
    from onnxcl.converters import needs_conversion
    from onnxcl.converters.settings import current_settings
    from onnxcl.models import NETWORKS
    from onnxcl.storage.writing import write_file

    _check_mode(context)
    if compare:
        _compare(*compare, tolerance, as_json)
        return
    output = output or (matrix and Path(f"{matrix.stem}.results.json"))
    sources = [cell.source for cell in read_matrix(matrix)] if matrix else models or ()
    if not any(map(needs_conversion, sources)):
        current_settings().check("onnx")
    _check_destinations([output, html], svg, [matrix, accuracy, *(results or ()), *map(Path, sources)])
    if results:
        runs = list(map(read_results, results))
        show("\n\n".join(map(report, runs)))
        _draw(runs, html, svg)
        return
    if seconds is None:
        seconds = 10.0 if mlperf else 3.0
    switched = [(), *((name,) for name in dict.fromkeys(off or ()))]
    settings = Settings(
        models or NETWORKS, batches or [None], precisions or ["fp32"], peers or None, threads, seconds, switched
    )
    if matrix and output:
        steps = _matrix(matrix, output)
    elif mlperf or accuracy:
        from onnxcl.bench.mlperf.scenarios import Demands, scenarios_named
        from onnxcl.bench.mlperf.suite import Request, run_loadgen
        from onnxcl.bench.report.text import loadgen_line
        from onnxcl.runtime.opencl.device import choose_device

        if not models:
            raise InputError("Name a model for LoadGen, such as resnet50, fashion or a file.")
        scenarios = scenarios_named(mlperf or ["Offline"])
        if (qps or latency_ms) and "Server" not in scenarios:
            raise InputError("--qps and --latency-ms are for the Server scenario. Add --mlperf Server.")
        request = Request(
            scenarios,
            Demands(seconds, qps, latency_ms),
            accuracy,
            preprocess and preprocess.value,
            crop,
            parse_size(image_size),
            logs,
        )
        steps = (
            (x, loadgen_line(x.loadgen[-1])) for x in run_loadgen(settings, request, choose_device(device), notify)
        )
    else:
        steps = (_startups if startup else _cases)(settings, device)
    for found, line in steps:
        if output:  # after every case, since a driver's crash would take the process with it
            write_file(output, found.to_json().encode())
        notify(line)
    show(found.to_json() if as_json else report(found))
    _draw([found], html, svg)
    if not found.ok:
        raise typer.Exit(MISMATCH if found.has_mismatch else FAILURE)


def _check_mode(context: typer.Context) -> None:
    """An option that would have no effect is a misunderstanding, which is better told than ignored."""
    flags = {x.name: "MODEL" if x.name == "models" else x.opts[0] for x in context.command.params}
    given = [name for name, x in context.params.items() if x is not None and x is not False and x not in ((), [])]
    mode = next((name for name in _MODES if name in given), "")
    for name in given:
        if name != mode and name not in _MODES[mode] and not name.startswith("convert_"):
            if not mode:
                needed = " or ".join(flags[other] for other, taken in _MODES.items() if name in taken)
                raise InputError(f"{flags[name]} goes with {needed}.")
            advice = "Set it in the file." if mode == "matrix" and name in _MODES[""] else "Leave it out."
            raise InputError(f"{flags[name]} does not go with {flags[mode]}. {advice}")


def _check_destinations(files: Iterable[Path | None], folder: Path | None, inputs: Iterable[Path | None]) -> None:
    from onnxcl.storage.writing import check_destination

    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, files):
        check_destination(path)
        if path.resolve() in taken:
            raise InputError(f"'{path}' is named twice, and would be overwritten. Choose another file.")
        taken.append(path.resolve())
    if folder and (folder.is_file() or folder.suffix == ".svg"):
        raise InputError(f"--svg takes a folder, since there are several charts, and not the file '{folder}'.")


def _cases(settings: Settings, device: str | None) -> Iterator[tuple[Results, str]]:
    from onnxcl.bench.report.text import progress
    from onnxcl.bench.suite import run_suite

    return ((found, progress(found.cases[-1])) for found in run_suite(settings, device))


def _startups(settings: Settings, choice: str | None) -> Iterator[tuple[Results, str]]:
    from onnxcl.bench import machine
    from onnxcl.bench.results import Results, now
    from onnxcl.bench.startup import measure_startups
    from onnxcl.runtime.opencl.device import choose_device

    device = choose_device(choice)
    found = Results(now(), machine.hardware(device), machine.versions(), asdict(settings))
    for startup in measure_startups(settings, device):
        found = replace(found, startups=(*found.startups, startup))
        yield found, f"{str(startup).splitlines()[0]}: {startup.cached_seconds:.2f} s"


def _matrix(path: Path, output: Path) -> Iterator[tuple[Results, str]]:
    from onnxcl.bench.matrix.file import read_matrix
    from onnxcl.bench.matrix.run import resume, start
    from onnxcl.bench.report.text import progress

    first = start(cells := read_matrix(path), output)
    verb = f"Resuming after {len(first.cases)} of" if first.cases else "Running"
    notify(f"{verb} {len(cells)} cell{'s' * (len(cells) > 1)}, into '{output}'. If it is interrupted, run it again.")
    for found in resume(cells, first):
        where = f"{found.cases[-1].device}: " if found.more_hardware else ""
        yield found, f"[{len(found.cases)}/{len(cells)}] {where}{progress(found.cases[-1])}"


def _draw(runs: Sequence[Results], html: Path | None, folder: Path | None) -> None:
    if not (html or folder):
        return
    from onnxcl.bench.report.charts import charts
    from onnxcl.bench.report.figures import WIDE
    from onnxcl.bench.report.page import page
    from onnxcl.storage.writing import write_file

    contents = {html: page(runs)} if html else {}
    if folder:
        if not (figures := charts(runs)):
            notify("warning: There is no chart to draw: no case has a ratio or an optimisation switched off.")
        folder.mkdir(parents=True, exist_ok=True)
        contents |= {folder / f"{name}.svg": figure.draw(WIDE).svg() for name, figure in figures.items()}
    for path, content in contents.items():
        write_file(path, content)
        notify(f"Wrote '{path}'.")


def _compare(old: Path, new: Path, percent: float | None, as_json: bool) -> None:
    from onnxcl.bench.report.compare import TOLERANCE, compare
    from onnxcl.bench.results import read_results

    if percent is not None and not 0 <= percent < 1e6:
        raise InputError(f"--tolerance takes a percentage, such as 10, not {percent}.")
    comparison = compare(read_results(old), read_results(new), TOLERANCE if percent is None else percent / 100)
    for warning in comparison.warnings:
        notify(f"warning: {warning}")
    if as_json:
        show_json({"regressions": comparison.regressions, **asdict(comparison)})
    else:
        show(comparison)
    if comparison.regressions:
        raise typer.Exit(MISMATCH)
