"""Finding the best instruction for products of integers. Each is tried in a child process, once."""

from contextlib import suppress
from dataclasses import replace
from functools import cache as once

import numpy as np

from onnxcl.child import Child, Crashed, Hung
from onnxcl.compiler.pack_weights import has_integer_products
from onnxcl.engine.source import compiler_digest
from onnxcl.engine.trials import Name, gives
from onnxcl.graph.dtypes import INT32
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Input
from onnxcl.graph.quantized import Dequantize
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.plan.features import DotInstruction
from onnxcl.plan.target import Options, Target
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.opencl.program import instruction_sets
from onnxcl.storage import cache
from onnxcl.targets.dots import PLAIN_BYTES, PLAIN_PAIRS

_SECONDS = 60


def needs_dot(graph: Graph) -> bool:
    return has_integer_products(graph) or any(isinstance(x.op, Dequantize) for x in graph.nodes)


def with_dot(context: Context, target: Target, graph: Graph) -> Target:
    if not needs_dot(graph):
        return target
    plain = PLAIN_PAIRS if target.backend == "cpu" else PLAIN_BYTES
    if target.options.units is not None and PLAIN_BYTES.name in target.options.units:
        return replace(target, dot=PLAIN_BYTES)
    is_own = not target.options.portable and target.backend == context.traits.target.backend
    return replace(target, dot=(is_own and _best(context)) or plain)


@once
def _best(context: Context) -> DotInstruction | None:
    listed = instruction_sets().split()
    is_unlisted = "flags" not in listed
    candidates = {x.name: x for x in context.traits.dots if is_unlisted or not x.flags or set(x.flags) & set(listed)}
    key = f"dot {compiler_digest()} {context.driver} {instruction_sets()}"
    if not candidates:
        return None
    if (known := cache.load("calibrations", key)) is not None:
        return candidates.get(known.decode())
    name, target = (context.device.platform, context.device.name), context.target(Options())
    try:
        best = next((dot for dot in candidates.values() if _passes(name, replace(target, dot=dot))), None)
    except OSError:  # no process can be started
        return None
    cache.store("calibrations", key, best.name.encode() if best else b"none")
    return best


def _passes(name: Name, target: Target) -> bool:
    with Child(keeps_log=True) as child, suppress(Crashed, Hung):
        return child.call(multiplies_integers, name, target, timeout=_SECONDS)
    return False


def multiplies_integers(name: Name, target: Target) -> bool:
    """The extremes of both sides meet, so an instruction that saturates fails."""
    random = np.random.default_rng(0)
    a = random.choice(np.array([0, 1, 254, 255], np.uint8), (8, 64))
    b = random.choice(np.array([-128, -127, 3, 127], INT32), (64, 32))
    graph = Graph({"y": Tensor.make(Input("a", a.shape, a.dtype)).cast(INT32) @ constant(b)})
    return gives(name, target, graph, {"a": a}, {"y": a @ b})
