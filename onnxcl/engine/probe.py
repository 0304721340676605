"""Finding out what a GPU can do beyond OpenCL 1.2. No query is enough: a product must come out right."""

from dataclasses import replace
from functools import cache

import numpy as np

from onnxcl.codegen.tile_rules import rank_tiles
from onnxcl.compiler import compile_graph
from onnxcl.engine.calibration import calibrated
from onnxcl.errors import DeviceError
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Input
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.tiles import SUB_GROUP, Precision, Problem
from onnxcl.plan.features import Features
from onnxcl.plan.target import MatrixUnit, Options, Target
from onnxcl.runtime.executable import Executable, GroupTooLarge
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.weights import Weights
from onnxcl.targets import emulated_instruction, units_named

_SIDE = 512
_PRECISIONS: tuple[Precision, ...] = ("tf32", "fp16")


def with_features(context: Context, target: Target, *, afresh: bool = False) -> Target:
    """Those that calibration has checked, with its costs; or those that the options name."""
    options = target.options
    if target.backend == "cpu" or target.gpu_costs.fma is not None:
        return target
    if context.device.kind in ("gpu", "accelerator") or options.portable:
        target = calibrated(context, target, afresh=afresh)
    elif options.units is not None:
        claims = context.traits.claims
        sub_groups = claims.sub_groups if SUB_GROUP in options.units else None
        target = replace(target, features=Features(sub_groups, claims.has_half and "half" in options.units))
    if options.units is not None and (twin := emulated_instruction(options.units)) is not None:
        costs = target.gpu_costs._replace(measured=())
        target = replace(target, features=target.features._replace(instruction=twin), gpu_costs=costs)
    return target


def with_matrix_units(context: Context, target: Target) -> Target:
    if target.backend == "cpu" or target.options.portable:
        return target
    names = target.options.units
    return target.with_units(_working_units(context) if names is None else units_named(names))


@cache
def _working_units(context: Context) -> tuple[MatrixUnit, ...]:
    working: tuple[MatrixUnit, ...] = ()
    for unit in context.traits.units:
        if not all(_multiplies(context, (*working, unit), precision) for precision in _PRECISIONS):
            break
        working = (*working, unit)
    return working


def _multiplies(context: Context, units: tuple[MatrixUnit, ...], precision: Precision) -> bool:
    """Whether the last unit's largest tile gets a product of small whole numbers exactly right."""
    a, b = np.random.default_rng(0).integers(-8, 9, (2, _SIDE, _SIDE)).astype(FLOAT32)
    graph = Graph({"y": Tensor.make(Input("x", a.shape, FLOAT32)) @ constant(b)})
    target = context.target(Options(precision)).with_units(units)
    problem = Problem(1, _SIDE, _SIDE, 1, _SIDE, precision)
    tile = max(rank_tiles(problem, target), key=target.staged_bytes)
    try:
        plan = compile_graph(graph, replace(target, tuned={problem: tile}))
        executable = Executable(plan, context, None, Weights(), str)
        return np.array_equal(executable.run(executable.frame({}), {"x": a})["y"], a @ b)
    except (DeviceError, GroupTooLarge):
        return False
