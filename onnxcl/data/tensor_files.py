"""Tensors in files: NumPy's .npy and .npz, and ONNX's .pb. Nothing is ever unpickled."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any
from urllib.parse import quote

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dtypes import Data, DType
from onnxcl.importer.model import load_external
from onnxcl.operators.registry import array_of
from onnxcl.storage.writing import check_destination, write_file

TENSOR_SUFFIXES = (".npy", ".npz", ".pb")
# From NumPy's parser of headers, and from zipfile, whose RuntimeError means an unknown method or a password.
_DAMAGED = (ValueError, TypeError, EOFError, SyntaxError, TokenError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_tensors(path: Path) -> dict[str, Data]:
    """A file's arrays by name. One that has no name is under ""."""
    try:
        if path.suffix.lower() == ".pb":
            return _read_proto(path)
        with path.open("rb") as file:
            stored = np.load(file, allow_pickle=False)
            arrays = {"": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except OSError as error:
        raise InputError(f"'{path}' cannot be read: {error.strerror or error}. Check the path.") from error
    except (MemoryError, OverflowError) as error:
        raise InputError(
            f"'{path}' is too large for memory, or its header is damaged. Split it, or save it again."
        ) from error
    except _DAMAGED as error:
        cause = "holds Python objects, which are unsafe to load" if "Object arr" in str(error) else "is no NumPy file"
        raise InputError(f"'{path}' {cause}, or is cut short. Save plain arrays with numpy.save.") from error
    # Zipping a folder adds strays, such as macOS's "._x.npy".
    arrays = {name: x for name, x in arrays.items() if isinstance(x, np.ndarray)}
    if not arrays:
        raise InputError(f"'{path}' holds no arrays. Save some with numpy.savez.")
    return arrays


def _read_proto(path: Path) -> dict[str, Data]:
    try:
        tensor = onnx.load_tensor_from_string(path.read_bytes())
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            load_external(tensor, path)
        return {tensor.name if isinstance(tensor.name, str) else "": array_of(tensor)}
    except (DecodeError, ModelError) as error:
        raise InputError(f"'{path}' is no ONNX tensor, or is cut short. Save one with onnx.save_tensor.") from error


def check_tensor_file(path: Path, outputs: int) -> None:
    """Refuse a hopeless destination before the model runs."""
    if path.suffix.lower() not in (".npz", ".npy") or path.is_dir():
        raise InputError(f"Cannot write '{path}'. Name a .npz file, or a .npy file for a single output.")
    if path.suffix.lower() == ".npy" and outputs != 1:
        raise InputError(f"A .npy file holds one array, but there are {outputs}. Write to '{path.stem}.npz'.")
    check_destination(path)


def write_tensors(path: Path, values: Mapping[str, Any]) -> None:
    """Write the whole file or none of it. The items of a sequence `s` become "s.0", "s.1" and so on."""
    arrays = [pair for name, value in values.items() for pair in _flatten(name, value)]
    check_tensor_file(path, len(arrays))
    content = io.BytesIO()
    if path.suffix.lower() == ".npy":
        np.save(content, arrays[0][1], allow_pickle=False)
    else:
        # Not numpy.savez, which takes an output named "file" for its own argument.
        with zipfile.ZipFile(content, "w") as archive:
            for name, array in arrays:
                with archive.open(f"{_member(name)}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    write_file(path, content.getvalue())


def portable(array: Data) -> Data:
    """The array in a type that NumPy alone can read: text for objects, float32 for bfloat16 and narrower types."""
    if array.dtype.kind == "O":
        return array.astype(str)
    return array.astype(np.float32) if is_outside_numpy(array.dtype) else array


def is_outside_numpy(dtype: DType) -> bool:
    """Whether it is one of ml_dtypes' types, such as bfloat16, which NumPy counts as user-defined."""
    return dtype.isbuiltin == 2


def _member(name: str) -> str:
    """An output's name in a zip file, quoted if unpacking it could climb out of a folder.

    A leading slash stays, since PyTorch's names have one and every unpacker drops it.
    """
    parts = re.split(r"[/\\]", name)
    return quote(name, safe="") if ".." in parts or re.match(r"[A-Za-z]:[/\\]", name) else name


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Data]]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(f"{name}.{key}", item)
    elif value is not None:
        yield name, portable(np.asarray(value))
