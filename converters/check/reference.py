"""What runs an export for its check: onnxruntime, or ONNX's much slower reference where no type of its own will do."""

import contextlib
import copy
import functools
from collections.abc import Collection
from typing import Any

import onnx
import onnxruntime
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as native

from onnxcl.converters.corrections.widening import WIDER, allowed_by_onnx, widen

_CPU = "CPUExecutionProvider"
# The check is far coarser than float32.
_SUBSTITUTES = {**WIDER, TensorProto.DOUBLE: (TensorProto.FLOAT,)}


def reference_session(model: onnx.ModelProto) -> Any:
    model = _with_exact_sigmoids(model)
    ports = (*model.graph.input, *model.graph.output)
    if all(port.type.tensor_type.elem_type != TensorProto.BFLOAT16 for port in ports):
        with contextlib.suppress(native.NotImplemented):
            return _session(model)
    model = copy.deepcopy(model)
    widen(model, _allowed_by_onnxruntime, _SUBSTITUTES)
    with contextlib.suppress(native.NotImplemented):
        return _WithBFloat16(model)
    return ReferenceEvaluator(model)


def _session(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    # The graph is on trial, not onnxruntime's rewrites of it; packing would only copy the weights once more.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4
    if _scatters_with_reduction(model.graph):
        options.intra_op_num_threads = 1  # its threads lose each other's updates to one place
    # By its full name, because onnxcl can stand in for onnxruntime.InferenceSession.
    session = onnxruntime.capi.onnxruntime_inference_collection.InferenceSession
    return session(model.SerializeToString(), options, providers=[_CPU])


def _with_exact_sigmoids(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnxruntime's is off by about 1e-7, which is all of a detector's score where it sees only noise."""
    if all(node.op_type != "Sigmoid" for node in model.graph.node):
        return model
    model, nodes = copy.deepcopy(model), []
    for node in model.graph.node:
        if node.op_type == "Sigmoid":
            names = [node.input[0], *(f"{node.output[0]}/step_{number}" for number in range(3)), node.output[0]]
            steps = zip(("Neg", "Softplus", "Neg", "Exp"), names, names[1:], strict=False)
            nodes += [onnx.helper.make_node(operator, [x], [y]) for operator, x, y in steps]
        else:
            nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    widen(model)  # Softplus lacks bfloat16
    return model


def _scatters_with_reduction(graph: onnx.GraphProto) -> bool:
    return any(
        (node.op_type, attribute.name) == ("ScatterND", "reduction") or _scatters_with_reduction(attribute.g)
        for node in graph.node
        for attribute in node.attribute
    )


class _WithBFloat16:
    """onnxruntime's Python interface lacks that type, so such inputs and outputs cross it as float32."""

    def __init__(self, model: onnx.ModelProto) -> None:
        outer = copy.deepcopy(model)
        graph, self._short = outer.graph, {}
        for ports, is_input in ((graph.input, True), (graph.output, False)):
            for port in ports:
                if port.type.tensor_type.elem_type == TensorProto.BFLOAT16:
                    short, wide = port.name, f"{port.name}/float32"
                    self._short[short], port.name, port.type.tensor_type.elem_type = wide, wide, TensorProto.FLOAT
                    if is_input:
                        graph.node.insert(0, onnx.helper.make_node("Cast", [wide], [short], to=TensorProto.BFLOAT16))
                    else:
                        graph.node.append(onnx.helper.make_node("Cast", [short], [wide], to=TensorProto.FLOAT))
        self._outputs, self._session = [port.name for port in model.graph.output], _session(outer)

    def run(self, names: list[str] | None, feed: dict[str, Any], options: Any = None) -> list[Any]:
        short, names = self._short, names or self._outputs
        feed = {short.get(name, name): x.astype("float32") if name in short else x for name, x in feed.items()}
        results = self._session.run([short.get(name, name) for name in names], feed, options)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
        return [x.astype(dtype) if name in short else x for name, x in zip(names, results, strict=True)]


def _allowed_by_onnxruntime(schema: onnx.defs.OpSchema, parameter: str) -> Collection[str]:
    kernels = [
        x for x in _kernels().get(schema.name, ()) if x.version_range[0] <= schema.since_version <= x.version_range[1]
    ]
    names = {name for kernel in kernels for name in kernel.type_constraints.get(parameter, ())}
    return names or allowed_by_onnx(schema, parameter)


@functools.cache
def _kernels() -> dict[str, list[Any]]:
    kernels: dict[str, list[Any]] = {}
    for kernel in native.get_all_opkernel_def():
        if kernel.provider == _CPU and not kernel.domain:
            kernels.setdefault(kernel.op_name, []).append(kernel)
    return kernels
