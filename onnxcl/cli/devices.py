"""`onnxcl devices`."""

import platform
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxcl
from onnxcl.cli import options
from onnxcl.cli.terminal import MISMATCH, show, show_json, show_table

if TYPE_CHECKING:
    from onnxcl.tools.selftest.supervisor import Outcome

_TIMEOUT = 120.0
_ADVICE = """Do not rely on this device yet. Try its maker's latest driver, and see docs/troubleshooting.md.
To report it, send the file that this writes: {command} --json > device.json"""


def devices(
    test: Annotated[
        bool, typer.Option("--test", help="Check every kind of kernel on one device, and time some; exit 1 on a fault.")
    ] = False,
    device: options.Device = None,
    timeout: Annotated[
        float | None,
        typer.Option(min=1, max=86400, metavar="SECONDS", help=f"When a test counts as hung. Default: {_TIMEOUT:g}."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the OpenCL devices, the best first, or test one."""
    if test:
        _test(device, timeout or _TIMEOUT, as_json)
    elif device is not None or timeout is not None:
        raise onnxcl.InputError("--device and --timeout belong to the test. Add --test.")
    else:
        _list(as_json)


def _list(as_json: bool) -> None:
    from onnxcl.runtime.opencl.driver import install_advice

    found = onnxcl.devices()
    if not found:
        raise onnxcl.DeviceError(f"No OpenCL device was found. {install_advice()}")
    if as_json:
        show_json(
            [
                {"index": index, "name": d.name, "kind": d.kind, "platform": d.platform, "memory": d.memory}
                for index, d in enumerate(found)
            ]
        )
    else:
        rows = [(index, d.kind, d.name, d.platform, f"{d.memory / 2**30:.1f} GiB") for index, d in enumerate(found)]
        show_table([("#", "kind", "name", "platform", "memory"), *rows])


def _test(choice: str | None, timeout: float, as_json: bool) -> None:
    from onnxcl.tools.selftest.supervisor import SelfTest

    say = (lambda text: None) if as_json else show
    host = {"onnxcl": onnxcl.__version__, "python": platform.python_version(), "system": platform.platform()}
    outcomes = []
    with SelfTest(choice, timeout) as test:
        device = test.describe_device()
        say("{name} ({kind}), {platform}, {version}, driver {driver}".format_map(device))
        say("onnxcl {onnxcl}, Python {python}, {system}\n".format_map(host))
        for outcome in test.run():
            outcomes.append(outcome)
            say(_line(outcome))
        wrong = sum(outcome.verdict != "ok" for outcome in outcomes)
        speed = None if wrong else test.measure_speed()
    if not wrong:
        say("\nIts speed could not be measured." if speed is None else _speed_lines(speed))
    if as_json:
        tests = list(map(asdict, outcomes))
        show_json({"version": 1, "ok": not wrong, "device": device, "host": host, "tests": tests, "speed": speed})
    elif wrong:
        command = "onnxcl devices --test"
        if choice is not None:
            command += f" --device {shlex.quote(choice)}"
        show(f"\n{wrong} of {len(outcomes)} tests failed. {_ADVICE.format(command=command)}")
    else:
        show(f"\nAll {len(outcomes)} tests agree with onnxruntime. Each error is a share of the largest value.")
    if wrong:
        raise typer.Exit(MISMATCH)


def _speed_lines(speed: dict[str, Any]) -> str:
    peak, copy = speed["peak_flops"], speed["copy_bytes_per_second"]
    lines = ["", f"peak      {peak / 1e9:,.0f} GFLOP/s by multiply-adds in registers, {copy / 1e9:,.0f} GB/s by a copy"]
    for name, x in speed["cases"].items():
        figure = f"{x['rate'] / 1e9:,.0f} {'GB/s' if x['peak'] == 'copy' else 'GFLOP/s'}"
        lines.append(f"{x['share']:<8.0%}  {name:24}  {figure} by {x['kernel']}")
    return "\n".join(lines)


def _line(outcome: "Outcome") -> str:
    error = "" if outcome.error is None else f"error {outcome.error:.1e} (limit {outcome.tolerance:.0e})"
    problem = (outcome.problem or "").partition("\n")[0][:200]
    verdict = "ok" if outcome.verdict == "ok" else outcome.verdict.upper()
    return f"{verdict:8}  {outcome.name:24}  {'  '.join(filter(None, (error, problem)))}"
