"""Finding out whether a device's tensor cores can be reached. No query says so: a product must come out right."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from onnxcl.codegen.tile_rules import rank_tiles
from onnxcl.compiler import compile_graph
from onnxcl.errors import DeviceError
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Input
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.tiles import Precision, Problem, Unit
from onnxcl.plan.target import Options, Target
from onnxcl.runtime.executable import Executable, GroupTooLarge
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.weights import Weights

_HOPPER_LOCAL_BYTES = 200 * 1024  # its driver reports 48 KB, but builds kernels that declare this much


def with_tensor_cores(device: Context, target: Target) -> Target:
    if target.backend == "cpu":
        return target
    return _equipped(target, _working_units(device) if target.options.units is None else target.options.units)


def _equipped(target: Target, units: frozenset[Unit]) -> Target:
    return replace(target, units=units, local_bytes=_HOPPER_LOCAL_BYTES if "wgmma" in units else target.local_bytes)


@cache
def _working_units(device: Context) -> frozenset[Unit]:
    if not device.is_nvidia:
        return frozenset()
    generation = device.handle.compute_capability_major_nv
    if generation < 8 or not _multiplies(device, "mma"):
        return frozenset()
    return frozenset({"mma", "wgmma"} if generation == 9 and _multiplies(device, "wgmma") else {"mma"})


def _multiplies(device: Context, unit: Unit) -> bool:
    """Whether the unit's largest tile gets a product of small whole numbers exactly right, in both precisions."""
    a, b = np.random.default_rng(0).integers(-8, 9, (2, 512, 512)).astype(FLOAT32)
    graph = Graph({"y": Tensor.make(Input("x", a.shape, FLOAT32)) @ constant(b)})
    precisions: tuple[Precision, ...] = ("tf32", "fp16")
    for precision in precisions:
        target = _equipped(device.target(Options(precision)), frozenset({"mma", unit}))
        problem = Problem(1, 512, 512, 1, 512, precision)
        tile = max(
            (tile for tile in rank_tiles(problem, target) if tile.unit == unit), key=lambda tile: tile.local_bytes
        )
        try:
            plan = compile_graph(graph, replace(target, tuned={problem: tile}))
            executable = Executable(plan, device, None, Weights(), str)
            if not np.array_equal(executable.run(executable.frame({}), {"x": a})["y"], a @ b):
                return False
        except (DeviceError, GroupTooLarge):
            return False
    return True
