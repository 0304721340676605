"""What the process that runs TensorFlow Lite's interpreter does."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import numpy as np

_WRAPPER = "tensorflow.lite.python.interpreter_wrapper._pywrap_tensorflow_interpreter_wrapper"
_WITH_XNNPACK, _WITHOUT_DELEGATES = 1, 3


def answer(
    source: str | bytes,
    subgraph: int,
    inputs: dict[int, Any],
    wanted: list[int],
    cleared: list[int],
    xnnpack: bool,
    run: bool,
    calls: int = 1,
) -> list[Any] | str:
    """The values of the `wanted` tensors after so many `calls` of a fresh interpreter, or its complaint.

    Unless `run`, `inputs` are shapes and so are the results, with None where only a run would tell.
    The `cleared` tensors start as zeros, and share their memory with no other.
    """
    try:
        content = Path(source).read_bytes() if isinstance(source, str) else source
        resolver = _WITH_XNNPACK if xnnpack else _WITHOUT_DELEGATES
        interpreter = _wrapper().CreateWrapperFromBuffer(content, resolver, [], bool(cleared), False)
        interpreter.SetNumThreads(1)
        for index, given in inputs.items():
            interpreter.ResizeInputTensor(index, np.array(given.shape if run else given, np.int32), False, subgraph)
        interpreter.AllocateTensors(subgraph)
        if not run:
            return [_planned_shape(interpreter, index, subgraph) for index in wanted]
        for _ in range(calls):
            for index, value in inputs.items():
                interpreter.SetTensor(index, value, subgraph)
            for index in cleared:
                interpreter.tensor(interpreter, index, subgraph).fill(0)
            interpreter.Invoke(subgraph)
        return [interpreter.GetTensor(index, subgraph) for index in wanted]
    except Exception as error:  # its errors have no base class
        return str(error) or "it gives no reason"


def _planned_shape(interpreter: Any, index: int, subgraph: int) -> list[int] | None:
    try:
        return list(interpreter.tensor(interpreter, index, subgraph).shape)
    except ValueError:  # it has no memory yet
        return None


def _wrapper() -> Any:
    """The interpreter's library, without the seconds that the rest of TensorFlow takes to import."""
    if "tensorflow" not in sys.modules and (spec := importlib.util.find_spec("tensorflow")):
        sys.modules["tensorflow"] = importlib.util.module_from_spec(spec)
        try:
            importlib.import_module(_WRAPPER)
        except (ImportError, RuntimeError):  # it needs libraries that only the whole package finds
            for name in [name for name in sys.modules if name.partition(".")[0] == "tensorflow"]:
                del sys.modules[name]
    return importlib.import_module(_WRAPPER)


def load() -> None:
    _wrapper()
