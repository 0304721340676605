"""From a graph to kernels that the device accepts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from onnxcl.compiler import compile_graph
from onnxcl.engine.probe import with_tensor_cores
from onnxcl.graph.dims import Expr, assume, hint, product
from onnxcl.graph.dtypes import FLOAT16
from onnxcl.graph.graph import Graph
from onnxcl.plan.plan import Plan
from onnxcl.plan.target import Target
from onnxcl.runtime.executable import GroupTooLarge
from onnxcl.runtime.opencl.context import Context

T = TypeVar("T")
_BUCKET = 8  # a GPU's tiles suit sizes within this factor of those that they were chosen for


class Builder:
    """Compiles for one device, and remembers how large a work-group its kernels really allow."""

    def __init__(self, device: Context, target: Target) -> None:
        self._context, self.target = device, target

    def build(self, graph: Graph, sizes: tuple[str, ...], bind: Callable[[Plan], T]) -> T:
        while True:
            target = self.target
            if target.options.precision != "fp32" or any(x.dtype == FLOAT16 for x in graph.nodes):
                target = with_tensor_cores(self._context, target)
            try:
                return bind(compile_graph(graph, target, sizes))
            except GroupTooLarge as refused:
                self.target = replace(self.target, group_size=1 << (refused.args[0] - 1).bit_length() - 1)


def guard_bucket(target: Target, symbols: Sequence[Expr]) -> None:
    if target.backend != "gpu":
        return
    work, low = product(symbols), 1
    while low * _BUCKET <= hint(work):
        low *= _BUCKET
    assume(work - low)
    assume(low * _BUCKET - 1 - work)
