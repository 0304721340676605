"""Asking onnxruntime what a program has told it.

Python cannot read the weights in a SessionOptions, the adapters in a RunOptions, or the seed. So onnxruntime is given
a probe, a model that only returns those. That works whenever and by whatever name the program set them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime
from onnxruntime.capi import _pybind_state as native
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Original

from onnxcl.engine.source import Source, compiler_digest
from onnxcl.errors import InputError, UnsupportedError
from onnxcl.graph.dtypes import Data
from onnxcl.storage import cache

# A start from stored plans does without onnx, so probes are cached too.
if TYPE_CHECKING:
    import onnx

BLANK = [0] * 9  # a shape that no weights have
_FATAL = 4  # onnxruntime's quietest log level


class Seeds:
    """Keys for a model's random operators, which repeat where onnxruntime's numbers would.

    There Dropout draws from one generator that `set_seed` starts again. The other operators have generators of their
    own, which take the seed that holds when their session opens.
    """

    def __init__(self, session_options: Any) -> None:
        self.probe = open_probe(cached("seeds", _seeds_probe), same_properties(session_options))
        self._has_dropout: bool | None = None

    def new_key(self, source: Source) -> bytes:
        if self._has_dropout is None:
            self._has_dropout = cached("dropout", lambda: bytes([_has_dropout(source.model.proto)]), source) == b"\1"
        uniform, kept = self.probe.run(None, {"drops": np.array(self._has_dropout)})
        return np.packbits(kept if self._has_dropout else uniform < 0.5).tobytes()


class Adapters:
    """LoRA adapters are values for those inputs of a model that have an initializer."""

    def __init__(self, source: Source, session_options: Any) -> None:
        def build() -> bytes:
            from onnx import helper

            declared = [value for value in source.model.graph.input if value.name in self._names]
            kinds = {value.name: value.type.tensor_type.elem_type for value in declared}
            inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
            return returning([blank(name, kind) for name, kind in kinds.items()], inputs)

        self._names = [name for name in source.ports if name not in source.required]
        self._probe = open_probe(cached("adapters", build, source), same_properties(session_options))

    def active_in(self, run_options: Any) -> dict[str, Data]:
        if not isinstance(run_options, onnxruntime.RunOptions):
            raise InputError(f"run_options must be onnxruntime's RunOptions or None, not {type(run_options).__name__}.")
        if run_options.terminate:
            raise InputError("The run was stopped, because its RunOptions have `terminate` set.")
        try:
            values = self._probe.run_with_ort_values(self._names, {}, run_options)
        except native.InvalidArgument as error:
            if "arena" not in str(error):
                raise InputError(f"An adapter in the RunOptions does not fit this model: {error}") from None
            # The run is to shrink the arena of a provider that the probe lacks. Its inputs have passed by then.
            if self._names:
                raise UnsupportedError(f"The adapters in these RunOptions cannot be read: {error}") from None
            return {}
        return {name: array_in(x) for name, x in zip(self._names, values, strict=False) if x.shape() != BLANK}


def cached(name: str, build: Callable[[], bytes], source: Source | None = None) -> bytes:
    """What `build` gives, through the cache. `source` is the model that it is built from, if any."""
    kind, owner = ("plans", source.owner) if source else ("probes", "")
    if source and not owner:
        return build()
    key = f"probe {compiler_digest()} {name}"
    if (contents := cache.load(kind, key, owner)) is None:
        contents = build()
        cache.store(kind, key, contents, owner)
    return contents


def blank(name: str, element_type: int | None = None) -> onnx.TensorProto:
    """An initializer that shows whether onnxruntime has put something in its place."""
    import onnx

    return onnx.TensorProto(name=name, data_type=element_type or onnx.TensorProto.FLOAT, dims=BLANK)


def returning(tensors: Iterable[onnx.TensorProto], inputs: Iterable[onnx.ValueInfoProto] = ()) -> bytes:
    """A probe whose outputs are its initializers."""
    import onnx

    tensors = list(tensors) or [blank("onnxcl nothing")]
    outputs = [onnx.ValueInfoProto(name=tensor.name) for tensor in tensors]
    graph = onnx.helper.make_graph([], "probe", list(inputs), outputs, tensors)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
    return bytes(model.SerializeToString())


def open_probe(probe: bytes, options: Any) -> Any:
    """A quiet, single-threaded session in onnxruntime. This changes `options`, so pass a copy."""
    options.log_severity_level, options.enable_profiling, options.optimized_model_filepath = _FATAL, False, ""
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = True  # a run may ask for it to shrink
    try:
        return Original(probe, options, enable_fallback=0, read_config_from_model=0)
    except Exception as error:  # onnxruntime has no base class for its errors
        raise _unreadable(error) from None


def whole_copy(options: Any) -> Any:
    """A copy of SessionOptions with the weights, less the providers. Only a session, even unopened, can make one."""
    is_profiling, options.enable_profiling = options.enable_profiling, False  # or that session would start a file
    try:
        return native.InferenceSession(options, cached("seeds", _seeds_probe), False, False).session_options
    except Exception as error:
        raise _unreadable(error) from None
    finally:
        if is_profiling:
            options.enable_profiling = True


def same_properties(options: Any) -> Any:
    """SessionOptions with the threads and the like of `options`, and nothing that their methods added."""
    result = onnxruntime.SessionOptions()
    for name, member in vars(onnxruntime.SessionOptions).items():
        if options is not None and isinstance(member, property):
            setattr(result, name, getattr(options, name))
    return result


def memory_of(value: Any) -> memoryview:
    """An OrtValue's bytes, valid while it lives."""
    return memoryview((ctypes.c_uint8 * value.tensor_size_in_bytes()).from_address(value.data_ptr()))


def tensor_in(value: Any, name: str = "") -> onnx.TensorProto:
    import onnx

    contents = bytes(memory_of(value))
    return onnx.TensorProto(name=name, data_type=value.element_type(), dims=value.shape(), raw_data=contents)


def array_in(value: Any) -> Data:
    """An OrtValue as an array. It goes through ONNX, which unpacks the types that are smaller than a byte."""
    from onnxcl.operators.registry import array_of

    return array_of(tensor_in(value))


def _unreadable(error: Exception) -> UnsupportedError:
    said = " ".join(str(error).split())
    return UnsupportedError(f"What the SessionOptions hold cannot be applied to this model. onnxruntime says: {said}")


def _seeds_probe() -> bytes:
    import onnx.parser

    text = """
        <ir_version: 10, opset_import: ["" : 21]>
        probe (bool drops) => (float[64] uniform, bool[64] kept) <float half = {0.5}> {
            uniform = RandomUniform<shape = [64]>()
            dropped, kept = Dropout(uniform, half, drops)
        }
    """
    return bytes(onnx.parser.parse_model(text).SerializeToString())


def _has_dropout(model: onnx.ModelProto) -> bool:
    from onnxcl.importer.protos import nodes_in

    return any(node.op_type == "Dropout" and any(node.input[2:]) for node in nodes_in(model))  # it has a training mode
