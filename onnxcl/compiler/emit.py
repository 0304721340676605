"""Render each group, and write down the plan."""

from __future__ import annotations

import numpy as np

from onnxcl.codegen.contraction import Contract, render_contraction
from onnxcl.codegen.group import Group
from onnxcl.codegen.kernel import Fault, prelude
from onnxcl.codegen.loops import render_loops
from onnxcl.graph.dtypes import INT32, INT64, Data
from onnxcl.graph.graph import Graph
from onnxcl.graph.tensor import Tensor
from onnxcl.plan.plan import Launch, Operand, Plan, Scratch
from onnxcl.plan.target import Target


def emit(graph: Graph, groups: list[Group], target: Target, sizes: tuple[str, ...]) -> Plan:
    kernels: dict[str, str] = {}
    launches: list[Launch] = []
    weights: list[Data] = []
    scratch: list[Scratch] = []
    faults: list[tuple[int, ...]] = []
    operands: dict[Tensor | Fault | None, Operand] = {None: Operand("sizes", 0, 4)}
    operands |= {x: Operand("input", n, x.dtype.itemsize) for n, x in enumerate(graph.inputs.values())}
    operands |= {x: Operand("output", n, x.dtype.itemsize) for n, x in enumerate(graph.outputs.values())}

    def declare(x: Tensor | Fault) -> Operand:
        if isinstance(x, Fault):
            faults.append(x.gather.origin)
            return Operand("fault", len(faults) - 1, 4)
        if x.value is not None:
            weights.append(np.ascontiguousarray(x.value))
            return Operand("weight", len(weights) - 1, x.dtype.itemsize)
        scratch.append(Scratch(x.size * x.dtype.itemsize, len(launches) if target.options.reuse_memory else 0, 0))
        return Operand("scratch", len(scratch) - 1, x.dtype.itemsize)

    for group in groups:
        is_product = any(isinstance(x.op, Contract) for x in group.anchors)
        kernel = (render_contraction if is_product else render_loops)(group, target, sizes)
        kernels[kernel.name] = kernel.source
        for x in kernel.arguments:
            if x is not None and x not in operands:
                operands[x] = declare(x)
            if (operand := operands[x]).space == "scratch":
                last = len(launches) if target.options.reuse_memory else len(groups)
                scratch[operand.number] = scratch[operand.number]._replace(last=last)
        launches.append(
            Launch(
                kernel.name,
                tuple(operands[x] for x in kernel.arguments),
                kernel.groups,
                kernel.group_size,
                kernel.elastic,
                origin=tuple(sorted({number for x in group.nodes for number in x.origin})),
                flops=sum(x.op.flops(x.spec, *(source.spec for source in x.inputs)) for x in group.nodes),
            )
        )
    return Plan(
        prelude=prelude(target),
        kernels=kernels,
        launches=tuple(launches),
        inputs={name: x.spec for name, x in graph.inputs.items()},
        outputs={name: x.spec for name, x in graph.outputs.items()},
        weights=tuple(weights),
        scratch=tuple(scratch),
        faults=tuple(faults),
        sizes=sizes,
        size_dtype=INT32 if "long" in target.lacking else INT64,
    )
