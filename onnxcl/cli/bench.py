"""`onnxcl bench`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxcl.cli import options
from onnxcl.cli.options import option
from onnxcl.cli.terminal import FAILURE, MISMATCH, notify, show, show_json
from onnxcl.errors import InputError
from onnxcl.storage.writing import check_destination, write_file

if TYPE_CHECKING:
    from onnxcl.bench.matrix.file import Cell
    from onnxcl.bench.results import Results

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


def bench(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="Built-in cases, .onnx or Keras files. [default: the networks]",
        ),
    ] = None,
    batches: Annotated[
        list[int] | None, option("--batch", "N", "Repeatable. [default: the model's own, or else 1]")
    ] = None,
    device: options.Device = None,
    threads: options.Threads = None,
    precisions: Annotated[
        list[str] | None, option("--precision", "NAME", "fp32, tf32, fp16 or bf16. Repeatable. [default: fp32]")
    ] = None,
    peers: Annotated[
        list[str] | None,
        option(
            "--peer",
            "NAME",
            "onnxruntime, pytorch, pytorch-compile, pytorch-eager, tensorflow, openvino, webgpu, jax or tinygrad. "
            "Repeatable. [default: the strongest for the device]",
        ),
    ] = None,
    seconds: Annotated[
        float | None, option("--seconds", "S", "Time spent timing each case. [default: 3, or 10 for LoadGen]")
    ] = None,
    off: Annotated[
        list[str] | None,
        option(
            "--off",
            "NAME",
            "Also time onnxcl without fusion, layout, folding, winograd, relays, bundles, tuning, memory-reuse "
            "or target. "
            "Repeatable.",
        ),
    ] = None,
    startup: Annotated[
        bool, option("--startup", None, "Measure the time to a first result, and peak memory, in new processes.")
    ] = False,
    matrix: Annotated[
        Path | None, option("--matrix", "FILE", "Run or resume the cases of a TOML file, a process each.")
    ] = None,
    mlperf: Annotated[
        list[str] | None,
        option(
            "--mlperf", "SCENARIO", "Run under MLCommons' LoadGen: SingleStream, Offline, Server or all. Repeatable."
        ),
    ] = None,
    qps: Annotated[float | None, option("--qps", "N", "LoadGen: Server's rate. [default: one that holds]")] = None,
    latency_ms: Annotated[
        float | None, option("--latency-ms", "MS", "LoadGen: Server's bound. [default: 100, or ten calls]")
    ] = None,
    logs: Annotated[Path | None, option("--logs", "FOLDER", "LoadGen: keep its own files here.")] = None,
    accuracy: Annotated[
        Path | None, option("--accuracy", "DATA", "Score a classifier on labelled data, in LoadGen's accuracy mode.")
    ] = None,
    preprocess: options.Preprocess = None,
    crop: options.Crop = None,
    image_size: Annotated[
        str | None, option("--image-size", "HEIGHT,WIDTH", "Of the data, if the model leaves it open.")
    ] = None,
    as_json: options.Json = False,
    output: Annotated[Path | None, option("--output -o", "FILE", "Write the results as JSON.")] = None,
    html: Annotated[Path | None, option("--html", "FILE", "Write a report with charts, as one page.")] = None,
    svg: Annotated[Path | None, option("--svg", "FOLDER", "Write each chart as an SVG file.")] = None,
    results: Annotated[
        list[Path] | None, option("--results", "FILE", "Report on stored results instead of measuring. Repeatable.")
    ] = None,
    compare: Annotated[
        tuple[Path, Path] | None, option("--compare", "OLD NEW", "Compare stored results; exit 1 on a regression.")
    ] = None,
    tolerance: Annotated[
        float | None, option("--tolerance", "PERCENT", "Comparing: the least change that counts. [default: 5]")
    ] = None,
) -> None:
    """Measure onnxcl beside other runtimes, after checking that they agree."""
    _check_mode(context)
    if compare:
        _compare(*compare, tolerance, as_json)
        return
    from onnxcl.bench.catalogue import path_of
    from onnxcl.bench.matrix.file import read_matrix
    from onnxcl.bench.mlperf.scenarios import Demands, scenarios_named
    from onnxcl.bench.report.text import progress, report
    from onnxcl.bench.results import read_results
    from onnxcl.bench.startup import run_startups
    from onnxcl.bench.suite import Settings, run_suite
    from onnxcl.converters import needs_conversion
    from onnxcl.converters.settings import current_settings
    from onnxcl.models import NETWORKS
    from onnxcl.runtime.opencl.device import choose_device

    sources = models or []
    if matrix:
        cells, output = read_matrix(matrix), output or Path(f"{matrix.stem}.results.json")
        sources = [cell.source for cell in cells]
    paths = list(filter(None, map(path_of, sources)))
    if not any(map(needs_conversion, sources)):
        current_settings().check("onnx")
    _check_destinations([output, html], svg, [matrix, accuracy, *(results or ()), *map(Path, paths)])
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
        updates = _run_matrix(cells, output)
    elif mlperf or accuracy:
        from onnxcl.bench.mlperf.suite import Request, run_loadgen

        if not models:
            raise InputError("Name a model for LoadGen, such as resnet50, fashion or a file.")
        scenarios = scenarios_named(mlperf or ["Offline"])
        if (qps or latency_ms) and "Server" not in scenarios:
            raise InputError("--qps and --latency-ms are for the Server scenario. Add --mlperf Server.")
        demands, size = Demands(seconds, qps, latency_ms), options.parse_image_size(image_size)
        request = Request(scenarios, demands, accuracy, preprocess.value if preprocess else None, crop, size, logs)
        updates = run_loadgen(settings, request, choose_device(device), notify)
    elif startup:
        updates = run_startups(settings, choose_device(device))
    else:
        updates = run_suite(settings, device)
    for found in updates:
        if output:  # after every case, since a driver's crash would take the process with it
            write_file(output, found.to_json().encode())
        notify(_place_in_matrix(found) + progress(found) if matrix else progress(found))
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
        if name == mode or name in _MODES[mode] or name.startswith("convert_"):
            continue
        if not mode:
            needed = " or ".join(flags[other] for other, taken in _MODES.items() if name in taken)
            raise InputError(f"{flags[name]} goes with {needed}.")
        advice = "Set it in the file." if mode == "matrix" and name in _MODES[""] else "Leave it out."
        raise InputError(f"{flags[name]} does not go with {flags[mode]}. {advice}")


def _check_destinations(files: Iterable[Path | None], folder: Path | None, inputs: Iterable[Path | None]) -> None:

    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, files):
        check_destination(path)
        if path.resolve() in taken:
            raise InputError(f"'{path}' is named twice, and would be overwritten. Choose another file.")
        taken.append(path.resolve())
    if folder and (folder.is_file() or folder.suffix == ".svg"):
        raise InputError(f"--svg takes a folder, since there are several charts, and not the file '{folder}'.")


def _run_matrix(cells: Sequence["Cell"], output: Path) -> Iterator["Results"]:
    from onnxcl.bench.matrix.run import resume, start
    from onnxcl.bench.results import plural

    first = start(cells, output)
    verb = f"Resuming after {len(first.cases)} of" if first.cases else "Running"
    notify(f"{verb} {plural(len(cells), 'cell')}, into '{output}'. If it is interrupted, run it again.")
    return resume(cells, first)


def _place_in_matrix(found: "Results") -> str:
    place = f"[{len(found.cases)}/{len(found.cases) + found.remaining}] "
    return f"{place}{found.cases[-1].device}: " if found.more_hardware else place


def _draw(runs: Sequence["Results"], html: Path | None, folder: Path | None) -> None:
    if not (html or folder):
        return
    from onnxcl.bench.report.charts import charts
    from onnxcl.bench.report.figures import WIDE
    from onnxcl.bench.report.page import page

    contents = {html: page(runs)} if html else {}
    if folder:
        drawn = charts(runs)
        if not drawn:
            notify("warning: There is no chart to draw: no case has a ratio or an optimisation switched off.")
        folder.mkdir(parents=True, exist_ok=True)
        contents |= {folder / f"{name}.svg": chart.svg(WIDE) for name, chart in drawn.items()}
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
