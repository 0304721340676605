"""XLA through JAX, on convolutional networks: batch norm folded, channels last, the weights on the device."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax import lax
from jax import numpy as jnp

from onnxcl.bench.contestant import Conditions, Contestant, Unavailable
from onnxcl.bench.peers.onnxruntime import simplified
from onnxcl.bench.workload import Workload

Sizes = Sequence[int]
_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def _conv(x: Any, weight: Any, bias: Any = None, *, layout: str, group: int = 1, **window: Any) -> Any:
    strides, dilations = window.get("strides", (1, 1)), window.get("dilations", (1, 1))
    y = lax.conv_general_dilated(x, weight, strides, _pads(window), None, dilations, ("NHWC", layout, "NHWC"), group)
    return y if bias is None else y + bias


def _max_pool(x: Any, *, kernel_shape: Sizes, strides: Sizes = (1, 1), **window: Any) -> Any:
    pads = [(0, 0), *_pads(window), (0, 0)]
    return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, (1, *kernel_shape, 1), (1, *strides, 1), pads)


def _pads(window: Mapping[str, Any]) -> list[tuple[int, int]]:
    if window.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
        raise Unavailable("the translation to JAX lacks SAME padding")
    top, left, bottom, right = window.get("pads", (0, 0, 0, 0))
    return [(top, bottom), (left, right)]


def _gemm(a: Any, b: Any, c: Any = 0, **form: Any) -> Any:
    product = (a.T if form.get("transA") else a) @ (b.T if form.get("transB") else b)
    return form.get("alpha", 1) * product + form.get("beta", 1) * c


def _pad(x: Any, pads: Any, value: Any = 0, *, mode: bytes = b"constant") -> Any:
    return jnp.pad(x, pads.reshape(2, -1).T.tolist(), mode.decode(), constant_values=value)


# Tensors of four axes are held channels-last. These take them so; the others see ONNX's order, and XLA cancels the
# transpositions that meet.
_CHANNELS_LAST: dict[str, Callable[..., Any]] = {"Conv": _conv, "MaxPool": _max_pool}
_POINTWISE: dict[str, Callable[..., Any]] = {
    "Add": jnp.add,
    "Clip": jnp.clip,
    "Mul": jnp.multiply,
    "Relu": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
}
_OPERATORS: dict[str, Callable[..., Any]] = (
    _CHANNELS_LAST
    | _POINTWISE
    | {
        "Gemm": _gemm,
        "MatMul": jnp.matmul,
        "Pad": _pad,
        "ReduceMean": lambda x, axes, keepdims=1, **_: x.mean(tuple(np.ravel(axes).tolist()), keepdims=bool(keepdims)),
        "Reshape": lambda x, shape, **_: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())]),
        "Transpose": lambda x, *, perm=None: x.transpose(perm),
    }
)


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes three quarters of the GPU's memory
    on_cpu = conditions.device.kind == "cpu"
    if on_cpu and conditions.threads:
        raise Unavailable("its number of threads cannot be set")
    try:
        device = jax.devices("cpu" if on_cpu else "gpu")[0]
    except RuntimeError:
        raise Unavailable(f"jax {jax.__version__} finds no GPU") from None
    graph, layout = simplified(workload).graph, "HWIO" if on_cpu else "OHWI"
    if lacking := {node.op_type for node in graph.node} - _OPERATORS.keys():
        raise Unavailable(f"the translation to JAX lacks {', '.join(sorted(lacking))}")
    floats = np.float16 if conditions.precision == "fp16" else np.float32
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    filters = {node.input[1] for node in graph.node if node.op_type == "Conv"}
    # Indices and bounds are fixed at compilation. Weights are arguments, as they are in Flax.
    fixed = {name: x for name, x in stored.items() if x.dtype.kind != "f" or not x.ndim}
    given = {name: x for name, x in {**stored, **workload.feed}.items() if name not in fixed}
    given |= {name: given[name].transpose(["OIHW".index(axis) for axis in layout]) for name in filters}
    given = jax.device_put({name: np.ascontiguousarray(x, floats) for name, x in given.items()}, device)
    fixed |= {name: x.astype(floats) for name, x in fixed.items() if x.dtype.kind == "f"}

    def network(arguments: Mapping[str, Any]) -> list[Any]:
        values = {
            name: x if name in filters else _transposed(x, _TO_LAST) for name, x in {**fixed, **arguments}.items()
        }
        for node in graph.node:
            values[node.output[0]] = _apply(node, [values[name] for name in node.input if name], layout)
        return [_transposed(values[value.name], _TO_FIRST) for value in graph.output]

    with jax.default_matmul_precision("highest" if conditions.precision == "fp32" else "tensorfloat32"):
        compiled = jax.jit(network).lower(given).compile()

    def call() -> Any:
        return jax.block_until_ready(compiled(given))

    setup = "data on the device, batch norm folded, channels-last"
    return [Contestant("jax", f"{device.device_kind} ({device})", setup, call, lambda: list(map(np.asarray, call())))]


def _apply(node: onnx.NodeProto, inputs: list[Any], layout: str) -> Any:
    function = _OPERATORS[node.op_type]
    attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    if node.op_type == "Conv":
        attributes["layout"] = layout
    if node.op_type in _CHANNELS_LAST or (node.op_type in _POINTWISE and all(x.ndim in (0, 4) for x in inputs)):
        return function(*inputs, **attributes)
    return _transposed(function(*(_transposed(x, _TO_FIRST) for x in inputs), **attributes), _TO_LAST)


def _transposed(x: Any, order: Sizes) -> Any:
    return x.transpose(order) if x.ndim == 4 else x
