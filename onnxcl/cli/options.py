"""The arguments and options that several commands share."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from onnxcl.cli.terminal import notify
from onnxcl.errors import InputError
from onnxcl.keyword_groups import with_parameters

Policy = StrEnum("Policy", ["allow", "warn", "error"])
Arithmetic = StrEnum("Arithmetic", ["fp32", "tf32", "fp16", "bf16"])
Preprocessing = StrEnum("Preprocessing", ["raw", "unit", "tf", "caffe", "torch", "bgr"])


def option(flags: str, metavar: str | None, text: str, **more: Any) -> Any:
    return typer.Option(*flags.split(), metavar=metavar, help=text, **more)


ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An .onnx, .keras, .h5, .pb or .tflite file, or a SavedModel folder.")
]
Device = Annotated[
    str | None, option("--device", "DEVICE", "A number from `onnxcl devices`, gpu, cpu, or part of a name.")
]
Precision = Annotated[Arithmetic, typer.Option("--precision", help="All but fp32 trade accuracy for speed on a GPU.")]
Fallback = Annotated[Policy, typer.Option("--fallback", help="What to do about operators that must run on the CPU.")]
Threads = Annotated[int | None, typer.Option("--threads", min=1, metavar="N", help="Cores that a CPU device may use.")]
Shapes = Annotated[
    list[str] | None, option("--shape", "NAME=1,2,3", "The shape of an input whose sizes are open. Repeatable.")
]
Sources = Annotated[
    list[str] | None,
    option(
        "--input -i",
        "[NAME=]FILE",
        "A .npy, .npz or .pb file, an image, or a folder of images. Repeatable. Without it, seeded random data.",
    ),
]
Preprocess = Annotated[
    Preprocessing | None,
    option("--preprocess", None, "How to scale images. Without it, as the model or its folder says."),
]
Crop = Annotated[
    float | None, option("--crop", "[SHARE]", "Keep the centre of images: 0.875 without a number; 0 for no crop.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@dataclass(frozen=True)
class Inputs:
    """The options that say what a model is fed."""

    sources: Sources = None
    shapes: Shapes = None
    preprocess: Preprocess = None
    crop: Crop = None


@dataclass(frozen=True)
class Target:
    """The options that say what a model is compiled for."""

    device: Device = None
    precision: Precision = Arithmetic.fp32
    fallback: Fallback = Policy.warn

    def keywords(self) -> dict[str, Any]:
        """As `InferenceSession` takes them."""
        return vars(self) | {"precision": self.precision.value, "fallback": self.fallback.value}


@dataclass(frozen=True)
class Session(Target):
    threads: Threads = None


class Command(TyperCommand):
    """typer has no options whose value may be left out, as that of --crop may."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [
            "--crop=0.875" if word == "--crop" and not re.fullmatch(r"-?[\d.]+", following) else word
            for word, following in pairwise([*args, ""])
        ]
        return super().parse_args(ctx, words)


def _conversion(kind: Any, flag: str, metavar: str | None, text: str) -> Any:
    return Annotated[kind, option(flag, metavar, f"Converting: {text}")]


_CONVERSION = {
    "specs": _conversion(list[str] | None, "--spec", "NAME=[TYPE:]?,2,3", "an input; ? is an open size. Repeatable."),
    "example": _conversion(Path | None, "--example", "FILE", "an .npz file of inputs to verify the export with."),
    "signature": _conversion(str | None, "--signature", "NAME", "which one of a SavedModel or a .tflite file."),
    "stream": _conversion(bool, "--stream", None, "give a .tflite file's state as further inputs and outputs."),
    "from_tensors": _conversion(list[str] | None, "--from-tensor", "NAME", "an input of a frozen graph. Repeatable."),
    "to_tensors": _conversion(list[str] | None, "--to-tensor", "NAME", "an output of a frozen graph. Repeatable."),
    "custom_objects": _conversion(Path | None, "--custom-objects", "FILE", "a Python file that defines custom layers."),
    "unsafe": _conversion(
        bool, "--unsafe", None, "let a Keras file run the code in it. Only for files that you trust."
    ),
}
_LOADING = ("custom_objects", "unsafe")  # those that training has a use for, since it exports nothing


def converting(command: Callable[..., None]) -> Callable[..., None]:
    """Give the options of a conversion to a command that takes a model. Any other command is returned as it is."""
    own = inspect.signature(command).parameters
    if not {"model", "models", "source"} & set(own):
        return command
    offered = _LOADING if command.__name__ == "train" else _CONVERSION

    def with_settings(**arguments: Any) -> None:
        from onnxcl.converters.settings import Settings, exporting_with, parse_spec

        given = {name: arguments.pop(f"convert_{name}", None) or None for name in _CONVERSION}
        settings = Settings(
            input_signature=list(map(parse_spec, given["specs"])) if given["specs"] else None,
            example=given["example"],
            signature=given["signature"],
            inputs=given["from_tensors"],
            outputs=given["to_tensors"],
            custom_objects=given["custom_objects"],
            safe_mode=not given["unsafe"],
            stream=given["stream"],
        )
        with exporting_with(settings):
            command(**arguments)

    added = [
        inspect.Parameter(f"convert_{name}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_CONVERSION[name])
        for name in offered
    ]
    return with_parameters(with_settings, command, [*own.values(), *added])


def parse_shapes(texts: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts or []:
        name, _, listed = text.rpartition("=")
        sizes = [size.strip() for size in listed.split(",")] if listed else []
        if not name or not all(size.isdecimal() for size in sizes):
            raise InputError(f"--shape takes an input's name and its sizes, such as x=1,224,224,3, not {text!r}.")
        shapes[name] = tuple(map(int, sizes))
    return shapes


def parse_image_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    sizes = [size.strip() for size in text.lower().replace("x", ",").split(",")]
    if len(sizes) > 2 or not all(size.isdecimal() and int(size) for size in sizes):
        raise InputError(f"--image-size takes a height and a width, such as 224,224, not {text!r}.")
    return int(sizes[0]), int(sizes[-1])


def onnx_path(model: Path) -> Path:
    """The model as ONNX. One of TensorFlow's is exported the first time, and comes from the cache after that."""
    from onnxcl.converters import needs_conversion
    from onnxcl.converters.settings import current_settings
    from onnxcl.inference.exports import cached_export

    if not needs_conversion(model):
        current_settings().check("onnx")
        return model
    if model.exists():
        notify(f"Loading {model.name} (converting it to ONNX the first time) ...")
    return cached_export(model)
