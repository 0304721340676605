"""The command line. A command imports the library inside its function, so that `--help` starts at once."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import onnxcl
from onnxcl.cli import options
from onnxcl.cli.bench import bench
from onnxcl.cli.cache import cache
from onnxcl.cli.check import check
from onnxcl.cli.compile import compile_model
from onnxcl.cli.convert import convert
from onnxcl.cli.demo import demo
from onnxcl.cli.devices import devices
from onnxcl.cli.execute import execute
from onnxcl.cli.explain import explain
from onnxcl.cli.generate import generate
from onnxcl.cli.profile import profile
from onnxcl.cli.run import run
from onnxcl.cli.serve import serve
from onnxcl.cli.terminal import reporting
from onnxcl.cli.train import train
from onnxcl.cli.tune import tune

app = typer.Typer(
    help="Run ONNX, Keras and TensorFlow models on any OpenCL device.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, devices, convert, run, generate, check, explain, profile, train, serve, tune, bench, cache):
    app.command(cls=options.Command)(options.converting(command))
app.command("compile")(options.converting(compile_model))
app.command("exec", context_settings={"allow_interspersed_args": False})(execute)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"onnxcl {onnxcl.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Add the traceback to an error. It may go anywhere.")] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 when a cross-check finds a mismatch, or with 2 after a failure."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    # People add --debug to the end of the line that has just failed. What follows "--" is not ours.
    end = words.index("--") if "--" in words else len(words)
    with reporting(debug="--debug" in words[:end]):
        if words == ["devices"]:  # there is nothing to parse, and typer would load pydantic, which is slow
            devices()
            sys.exit(0)
        app([word for word in words[:end] if word != "--debug"] + words[end:], prog_name="onnxcl")
