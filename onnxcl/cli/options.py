"""The arguments and options that several commands share."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from onnxcl.cli.terminal import notify
from onnxcl.errors import InputError


class Policy(StrEnum):
    allow = "allow"
    warn = "warn"
    error = "error"


class Arithmetic(StrEnum):
    fp32 = "fp32"
    tf32 = "tf32"
    fp16 = "fp16"


class Preprocessing(StrEnum):
    raw = "raw"
    unit = "unit"
    tf = "tf"
    caffe = "caffe"
    torch = "torch"


ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An .onnx, .keras or .h5 file, or a SavedModel folder.")
]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="A number from `onnxcl devices`, gpu, cpu, or part of a name."),
]
Precision = Annotated[Arithmetic, typer.Option("--precision", help="tf32 and fp16 trade accuracy for speed on a GPU.")]
Fallback = Annotated[Policy, typer.Option("--fallback", help="What to do about operators that must run on the CPU.")]
Threads = Annotated[int | None, typer.Option("--threads", min=1, metavar="N", help="Cores that a CPU device may use.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1,2,3", help="The shape of an input whose sizes are open. Repeatable."),
]
Sources = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="A .npy, .npz or .pb file, an image, or a folder of images. Repeatable. Without it, seeded random data.",
    ),
]
Preprocess = Annotated[
    Preprocessing | None,
    typer.Option("--preprocess", help="How to scale images. Without it, as the model's metadata says, or else raw."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def parse_shapes(texts: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts or []:
        name, _, listed = text.rpartition("=")
        sizes = [size.strip() for size in listed.split(",")] if listed else []
        if not name or not all(size.isdecimal() for size in sizes):
            raise InputError(f"--shape takes an input's name and its sizes, such as x=1,224,224,3, not {text!r}.")
        shapes[name] = tuple(map(int, sizes))
    return shapes


def onnx_path(model: Path) -> Path:
    """The model as ONNX. One of TensorFlow's is exported the first time, and comes from the cache after that."""
    from onnxcl.converters import cached_export, needs_conversion
    from onnxcl.runtime.cache import cache_directory

    if not needs_conversion(model):
        return model
    if model.exists():
        notify(f"Loading {model.name} (converting it to ONNX the first time) ...")
    return cached_export(model, cache_directory() / "exports")
