"""From an exporter's spelling to the model that a person would write in PyTorch. Beating anything less proves nothing.

A rule looks at one call, and answers with a better call, with a value that already equals it, or with None.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import torch

from onnxcl.bench.peers.torch.operators import pool_can_pad
from onnxcl.bench.peers.torch.patterns import Pattern, matches, scalar
from onnxcl.bench.peers.torch.program import Call, Program

Rule: TypeAlias = Callable[[Program, str, Counter[str]], Call | str | None]


def optimise(program: Program) -> Program:
    rules = (drop_identities, linear, embedding, norm, gelu, silu, scale_input, scale_output, absorb_pad, attention)
    return rewrite(program, *rules)


def rewrite(program: Program, *rules: Rule) -> Program:
    program = program.copy()
    for rule in rules:
        uses = program.uses()
        same: dict[str, str] = {}
        for name, call in list(program.calls.items()):
            program.calls[name] = replace(call, inputs=tuple(same.get(x, x) for x in call.inputs))
            better = rule(program, name, uses)
            if isinstance(better, str):
                same[name] = better
            elif better:
                program.calls[name] = better
        program.outputs = [same.get(name, name) for name in program.outputs]
        program.sort_and_prune()
    return program


def drop_identities(program: Program, name: str, uses: Counter[str]) -> Call | str | None:
    """Reshapes that end where they began, adding 0 and multiplying by 1."""
    shape, call = program.shape(name), program.calls[name]
    if call.op == "Reshape":
        source = call.inputs[0]
        while program.shape(source) != shape and _only_reshapes(program, source):
            source = program.calls[source].inputs[0]
        return source if program.shape(source) == shape else None
    for pattern in (("Add", "x", 0.0), ("Mul", "x", 1.0)):
        for found in matches(program, pattern, name):
            if program.shape(found["x"]) == shape:
                return found["x"]
    return None


def _only_reshapes(program: Program, name: str) -> bool:
    if (call := program.made_by(name, "Transpose")) and "perm" in call.attributes:
        moved = [axis for axis in call.attributes["perm"] if program.shape(call.inputs[0])[axis] != 1]
        return moved == sorted(moved)
    return program.made_by(name, "Reshape") is not None


def linear(program: Program, name: str, uses: Counter[str]) -> Call | None:
    for found in matches(program, ("MatMul", "x", "weight"), name):
        weight = program.constants.get(found["weight"])
        if weight is not None and weight.ndim == 2:
            return Call("linear", (found["x"], program.constant(weight.T)))
    # TensorFlow flattens the leading axes around a product, which would keep its bias from being fused.
    for found in matches(program, ("Reshape", ("linear:y", ("Reshape", "x"), "weight")), name):
        outputs, inputs = program.shape(found["weight"])
        *leading, last = program.shape(found["x"]) or (None,)
        if uses[found["y"]] == 1 and last == inputs and program.shape(name) == (*leading, outputs):
            return Call("linear", (found["x"], found["weight"]))
    return None


def embedding(program: Program, name: str, uses: Counter[str]) -> Call | None:
    call = program.made_by(name, "Gather")
    if not call or call.attributes.get("axis", 0) != 0:
        return None
    table = program.constants.get(call.inputs[0])
    return Call("embedding", call.inputs) if table is not None and table.ndim == 2 else None


_CENTRED: Pattern = ("Sub:centred", "x", ("ReduceMean:mean", "x"))
_DRIFT: Pattern = ("ReduceMean:drift", "centred")
_VARIANCE: Pattern = ("Sub", ("ReduceMean:square", ("Mul", "centred", "centred")), ("Mul", _DRIFT, _DRIFT))
_FACTOR: Pattern = ("Reciprocal", ("Sqrt", ("Add", ("Max", _VARIANCE, 0.0), "epsilon")))
_KERAS_NORM: Pattern = ("Add", ("Mul", _CENTRED, ("Mul", _FACTOR, "scale")), "bias")


def norm(program: Program, name: str, uses: Counter[str]) -> Call | None:
    shape = program.shape(name)
    for found in matches(program, _KERAS_NORM, name):
        first, *others = (program.calls[found[key]].attributes for key in ("mean", "drift", "square"))
        axes, epsilon = first.get("axes", ()), scalar(program, found["epsilon"])
        if len(axes) != 1 or not first.get("keepdims", 1) or any(other != first for other in others):
            continue
        scale, bias = (_along(program, found[key], shape, axes[0]) for key in ("scale", "bias"))
        if scale is not None and bias is not None and epsilon is not None and program.shape(found["x"]) == shape:
            inputs = (found["x"], program.constant(scale), program.constant(bias))
            return Call("channel_norm", inputs, {"axis": axes[0], "epsilon": epsilon})
    return None


_GELUS: tuple[Pattern, ...] = (
    ("Mul", ("Mul", 0.5, "x"), ("Sub", 1.0, ("Erf", ("Mul", ("Neg", "x"), math.sqrt(0.5))))),  # Keras
    ("Mul", ("Mul", "x", ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0)), 0.5),  # PyTorch
)


def gelu(program: Program, name: str, uses: Counter[str]) -> Call | None:
    inputs = (found["x"] for pattern in _GELUS for found in matches(program, pattern, name))
    return next((Call("gelu", (x,)) for x in inputs if program.shape(x) == program.shape(name)), None)


def silu(program: Program, name: str, uses: Counter[str]) -> Call | None:
    return next((Call("silu", (found["x"],)) for found in matches(program, ("Mul", "x", ("Sigmoid", "x")), name)), None)


def scale_input(program: Program, name: str, uses: Counter[str]) -> Call | None:
    """A rescaling of the image goes into the first convolution."""
    if not (conv := program.made_by(name, "Conv")) or conv.inputs[1] not in program.constants:
        return None
    for found in matches(program, ("Transpose", ("Mul:scaled", "x", "factor")), conv.inputs[0]):
        factor = scalar(program, found["factor"])
        if factor is not None and program.shape(found["x"]) == program.shape(found["scaled"]):
            x = program.add(replace(program.calls[conv.inputs[0]], inputs=(found["x"],)))
            weight = program.constant(program.constants[conv.inputs[1]] * factor)
            return replace(conv, inputs=(x, weight, *conv.inputs[2:]))
    return None


def scale_output(program: Program, name: str, uses: Counter[str]) -> Call | None:
    """Biases, batch norms and layer scales go into the weights before them."""
    call = program.made_by(name, "Add", "Mul")
    if not call:
        return None
    for source, other in (call.inputs, call.inputs[::-1]):
        layer = program.made_by(source, "Conv", "linear")
        if not layer or uses[source] > 1 or any(x not in program.constants for x in layer.inputs[1:]):
            continue
        vector = _along(program, other, program.shape(source), 1 if layer.op == "Conv" else -1)
        if vector is None:
            continue
        weight, *bias = (program.constants[x] for x in layer.inputs[1:])
        if call.op == "Add":
            bias = [bias[0] + vector if bias else vector]
        else:
            weight, bias = weight * vector.reshape(-1, *[1] * (weight.ndim - 1)), [x * vector for x in bias]
        return replace(layer, inputs=(layer.inputs[0], *map(program.constant, (weight, *bias))))
    return None


def _along(program: Program, name: str, shape: tuple[int, ...], axis: int) -> torch.Tensor | None:
    """A constant as a vector, if it varies along only that axis when it is broadcast to `shape`."""
    value = program.constants.get(name)
    if value is None or not shape or value.ndim > len(shape):
        return None
    sizes = (1,) * (len(shape) - value.ndim) + tuple(value.shape)
    if value.numel() != sizes[axis] or sizes[axis] not in (1, shape[axis]):
        return None
    return value.reshape(-1).expand(shape[axis])


def absorb_pad(program: Program, name: str, uses: Counter[str]) -> Call | None:
    call = program.made_by(name, "Conv", "MaxPool")
    if not call:
        return None
    pad = program.made_by(call.inputs[0], "Pad")
    if not pad or pad.attributes.get("value", 0):
        return None
    extra = pad.attributes["pads"]
    if any(extra[:2] + extra[4:6]) or min(extra) < 0:  # it pads the batch or the channels, or it crops
        return None
    pads = [a + b for a, b in zip(call.attributes.get("pads", [0] * 4), extra[2:4] + extra[6:], strict=True)]
    if call.op == "MaxPool":
        # A pool pads with minus infinity, which does as well as zero only if nothing is negative.
        is_plain = not call.attributes.get("ceil_mode") and set(call.attributes.get("dilations", [1])) == {1}
        if not (is_plain and program.made_by(pad.inputs[0], "Relu")):
            return None
        if not pool_can_pad(pads, call.attributes["kernel_shape"]):
            return None
    return replace(call, inputs=(pad.inputs[0], *call.inputs[1:])).with_attributes(pads=pads)


_SCORES: Pattern = ("Div", ("MatMul:scores", "query", ("Transpose:keys", "key")), "divisor")
_ATTENTION: Pattern = ("MatMul", ("Softmax:weights", ("Add", _SCORES, "mask")), "value")


def attention(program: Program, name: str, uses: Counter[str]) -> Call | None:
    for found in matches(program, _ATTENTION, name):
        divisor, perm = scalar(program, found["divisor"]), program.calls[found["keys"]].attributes.get("perm", ())
        is_last_axis = program.calls[found["weights"]].attributes.get("axis", -1) in (-1, 3)
        is_plain = program.shape(found["scores"]) == program.shape(found["weights"])
        if divisor and len(perm) == 4 and is_last_axis and is_plain and len(program.shape(found["mask"])) > 1:
            key = program.add(Call("Transpose", (found["key"],), {"perm": [*perm[:2], perm[3], perm[2]]}))
            projections = _project_together(program, found["query"], key, found["value"])
            return Call("attention", (*projections, found["mask"]), {"scale": 1 / divisor})
    return None


def _project_together(program: Program, *heads: str) -> tuple[str, ...]:
    """Query, key and value as views of one product, as in PyTorch's own MultiheadAttention."""
    pattern = ("Transpose", ("Reshape:split", ("linear", "x", "weight", "bias")))
    parts = [found for name in heads for found in matches(program, pattern, name)]
    if len(parts) < len(heads) or len({found["x"] for found in parts}) > 1:
        return heads
    joined = [program.add(Call("Concat", tuple(p[key] for p in parts), {"axis": 0})) for key in ("weight", "bias")]
    product = program.add(Call("linear", (parts[0]["x"], *joined)))
    start, views = 0, []
    for name, found in zip(heads, parts, strict=True):
        end = start + program.shape(found["weight"])[0]
        view = program.add(Call("Slice", (product,), {"starts": [start], "ends": [end], "axes": [-1]}))
        for call in (program.calls[found["split"]], program.calls[name]):
            view = program.add(replace(call, inputs=(view,)))
        views.append(view)
        start = end
    return tuple(views)


def flatten_channels_first(program: Program, name: str, uses: Counter[str]) -> Call | None:
    """Reorder a dense layer's weights instead of its input. Only for a network that runs channels-first."""
    call = program.made_by(name, "linear")
    if not call:
        return None
    for found in matches(program, ("Reshape", ("Transpose:moved", "x")), call.inputs[0]):
        batch, *sizes = program.shape(found["moved"])
        is_flat = program.shape(call.inputs[0]) == (batch, math.prod(sizes))
        if is_flat and list(program.calls[found["moved"]].attributes.get("perm", ())) == [0, 2, 3, 1]:
            weight = program.constants[call.inputs[1]].reshape(-1, *sizes).permute(0, 3, 1, 2).flatten(1)
            x = program.add(Call("Reshape", (found["x"],), {"shape": [batch, -1]}))
            return replace(call, inputs=(x, program.constant(weight), *call.inputs[2:]))
    return None
