"""`onnxcl exec`."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Annotated

import typer

from onnxcl.cli import options
from onnxcl.cli.startup import sitecustomize
from onnxcl.errors import InputError
from onnxcl.keyword_groups import ungrouped

Command = Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")]
Only = Annotated[
    list[str] | None,
    typer.Option("--only", metavar="GLOB", help="Move only the models whose path or file name matches. Repeatable."),
]


@ungrouped
def execute(command: Command, only: Only = None, *, session: options.Session) -> None:
    """Run a Python program written for onnxruntime on OpenCL."""
    settings = {"only": only or [], **session.keywords()}
    folders = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        sitecustomize.SETTINGS: json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
    }
    program = shutil.which(command[0])
    if program is None:
        advice = (
            f"Try: onnxcl exec -- python {command[0]}" if command[0].endswith(".py") else "Check its name and PATH."
        )
        raise InputError(f"There is no program {command[0]!r} that can be run. {advice}")
    if os.name != "posix":
        status = wait_for([program, *command[1:]], environment)
        raise typer.Exit(ctypes.c_int32(status).value)  # Python would exit with -1 for a crash's code, over 2**31
    # Becoming the program gives it our signals and exit status. It must not inherit that Python ignores these two.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, command, environment)


def wait_for(command: list[str], environment: dict[str, str]) -> int:
    """The exit status of a child, where a process cannot be replaced. The console sends Ctrl-C to the child too."""
    with subprocess.Popen(command, env=environment) as child:
        interrupts = [getattr(signal, name) for name in ("SIGINT", "SIGBREAK") if hasattr(signal, name)]
        previous = {number: signal.signal(number, signal.SIG_IGN) for number in interrupts}
        previous[signal.SIGTERM] = signal.signal(signal.SIGTERM, lambda number, frame: child.terminate())
        try:
            return child.wait()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
