"""The tiled matrix product that every matmul and convolution becomes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxcl.codegen.block import Block, lane
from onnxcl.codegen.group import Group
from onnxcl.codegen.kernel import Kernel, Rendered
from onnxcl.codegen.scalars import Value
from onnxcl.codegen.tiles import CPU_CACHE_BYTES, Tile
from onnxcl.graph.dims import Dim, Shape, ceil_div, divide, hint, index_symbol, names, product, proven, same
from onnxcl.graph.dtypes import FLOAT32, Data
from onnxcl.graph.indexing import flatten
from onnxcl.graph.primitives import Primitive, Spec
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.views import Pad, View
from onnxcl.plan.target import Target


@dataclass(frozen=True)
class Contract(Primitive):
    """[batch, rows, taps, run] by packed [batch, panels, taps, run, tile.columns], giving [batch, rows, columns].

    The left side is a view of memory in which each run is contiguous. For a convolution that view is the image's
    windows, so addresses and padding are worked out once per row and tap, never per element.
    """

    tile: Tile
    columns: Dim

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((*inputs[0].shape[:2], self.columns), FLOAT32)

    def evaluate(self, *inputs: Data) -> Data:
        a, b = inputs
        return np.einsum("gmtk,gptkn->gmpn", a, b, optimize=True).reshape(*a.shape[:2], -1)[..., : self.columns]  # type: ignore[no-any-return]

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        return 2 * product(inputs[0].shape) * self.columns


class Run(NamedTuple):
    """Where a run starts. It is all zeros unless every condition is at least zero."""

    memory: Tensor
    offset: Dim
    conditions: list[Dim]


def find_run(left: Tensor) -> Run | None:
    """The run at (g, m, tap) of a contraction's left side, if the views show it to be contiguous."""
    step = index_symbol("k", left.shape[3])
    index, node, conditions = (*_position(left), step), left, list[Dim]()
    while isinstance(node.op, View):
        (source,) = node.inputs
        if isinstance(node.op, Pad) and node.op.fill != 0:
            return None
        conditions += [c for c in node.op.conditions(index, source.shape) if not proven(c)]
        index, node = node.op.source(index, source.shape), source
    offset = flatten(index, node.shape) - step
    if any("k" in names(value) for value in (offset, *conditions)) or (conditions and names(left.shape[3])):
        return None
    return Run(node, offset, conditions)


def _position(left: Tensor) -> Shape:
    return tuple(index_symbol(name, size) for name, size in zip(("g", "m", "tap"), left.shape, strict=False))


class Hooks:
    """What the templates call. They declare `g`, `m`, `tap`, and `k` and `n`, which count vectors."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        (self.anchor,) = kernel.group.anchors
        self.left, self.right = self.anchor.inputs

    def weights(self) -> str:
        return self.kernel.pointer(self.right)

    def run(self) -> str:
        """A pointer to the run of row `m` at `tap`."""
        run = find_run(self.left)
        assert run is not None
        address = f"{self.kernel.pointer(run.memory)} + ({self.kernel.text(run.offset)})"
        if not run.conditions:
            return address
        test = " & ".join(f"({self.kernel.text(condition)} >= 0)" for condition in run.conditions)
        return f"{test} ? {address} : {self.kernel.pointer(self._zeros)}"

    def load(self, variable: str, lanes: int) -> str:
        """Vector `k` of the run of row `m` at `tap`."""
        step = index_symbol("k", divide(self.left.shape[3], lanes)[0]) * lanes + lane(lanes)
        return str(Block(self.kernel, lanes).assign(variable, self.left, (*_position(self.left), step)))

    def store(self, value: str, lanes: int) -> str:
        """Finish and store vector `n` of row `m`."""
        column = index_symbol("n", divide(self.anchor.shape[2], lanes)[0]) * lanes + lane(lanes)
        block = Block(self.kernel, lanes, {self.anchor: Value(value, lanes)})
        return str(block.store(self.kernel.group.outputs, (*_position(self.left)[:2], column)))

    @cached_property
    def _zeros(self) -> Tensor:
        return constant(np.zeros(int(self.left.shape[3]), FLOAT32))


def render_contraction(group: Group, target: Target, sizes: tuple[str, ...]) -> Rendered:
    kernel = Kernel(group, target, sizes)
    hooks = Hooks(kernel)
    op = hooks.anchor.op
    assert isinstance(op, Contract)
    (batch, rows, taps, run), panels = hooks.left.shape, hooks.right.shape[1]
    bands = ceil_div(rows, op.tile.rows)
    lanes = target.lanes if target.skeleton == "cpu" else 4
    return kernel.render(
        "contraction",
        batch * bands * panels,
        1 if target.skeleton == "cpu" else op.tile.items,
        hooks=hooks,
        tile=op.tile,
        lanes=lanes,
        batch=batch,
        rows=rows,
        columns=op.columns,
        taps=taps,
        run=run,
        bands=bands,
        panels=panels,
        ragged=not same(divide(op.columns, lanes)[1], 0),
        # Panels that fit the cache together are all applied to a band of rows while that band is near.
        block=max(1, CPU_CACHE_BYTES // (4 * hint(taps * run) * op.tile.columns)),
    )
