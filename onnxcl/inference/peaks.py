"""What a device achieves at its best: a large copy's bandwidth, and a large matrix product's rate."""

import timeit
from functools import cache

import numpy as np

from onnxcl.compiler import compile_graph
from onnxcl.engine.probe import with_features, with_matrix_units
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Input
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.tiles import Precision
from onnxcl.plan.target import Options
from onnxcl.runtime.executable import Executable
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.opencl.copying import copiers
from onnxcl.runtime.weights import Weights

_COPIED = 2**27  # bytes: more than a cache holds
_SIDES = (1024, 4096)  # of the product. The second is for a device that hardly notices the first
_NOTICED = 1e-3  # seconds


@cache
def bytes_per_second(context: Context) -> float:
    """Those read and those written."""
    size, times = min(_COPIED, context.allocation_bytes // 2), 1 if context.device.kind == "cpu" else 10
    ways = copiers(context.device, size, times).values()
    return 2 * size * times / min(min(timeit.repeat(way, number=1, repeat=3)) for way in ways)


@cache
def flops_per_second(context: Context, operands: Precision) -> float:
    target = with_features(context, context.target(Options(operands, relays=False)))
    target = target if operands == "fp32" else with_matrix_units(context, target)
    for side in _SIDES:
        a, b = np.random.default_rng(0).standard_normal((2, side, side), FLOAT32)
        plan = compile_graph(Graph({"y": Tensor.make(Input("x", a.shape, FLOAT32)) @ constant(b)}), target)
        executable = Executable(plan, context, None, Weights(), str)
        times = executable.time(executable.frame({}), {"x": a}, 5)
        seconds = sum(time for time, launch in zip(times, plan.launches, strict=True) if launch.tiling)
        if seconds > _NOTICED:
            break
    return 2 * side**3 / seconds
