"""Fold per-feature constants, such as batch norm's, into the weights and the bias of the product before them."""

from typing import NamedTuple

import numpy as np

from onnxcl.graph.dims import same
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import coming_from
from onnxcl.graph.primitives import Conv, Map, MatMul
from onnxcl.graph.tensor import Tensor


class Affine(NamedTuple):
    """`product * scale + shift`, not yet built. Without a scale, `product` is any node."""

    product: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None
    origin: tuple[int, ...] = ()

    def built(self) -> Tensor:
        result = self.product
        if self.scale is not None:
            x, weights = result.inputs
            scaled = weights * self.scale.reshape([self.scale.size])
            overflows = not np.isfinite(scaled.numpy()).all()
            result = result * self.scale if overflows else Tensor.make(result.op, x, scaled)
        return result if self.shift is None else result + self.shift


def fold_scales(graph: Graph) -> Graph:
    uses = graph.uses()
    readers = {x: node for node in graph.nodes for x in node.inputs if uses[x] == 1}
    foldable: set[Tensor] = set()  # products, and the steps after them, that only the next step reads

    def is_step(node: Tensor) -> bool:
        return node.op in (Map("mul"), Map("add")) and any(
            x in foldable and _is_per_feature(other, x) for x, other in (node.inputs, node.inputs[::-1])
        )

    def rule(node: Tensor, inputs: list[Affine]) -> Affine:
        if is_step(node):
            (result, other) = inputs if node.inputs[0] in foldable else inputs[::-1]
            value = other.product
            if node.op == Map("add"):
                result = result._replace(shift=value if result.shift is None else result.shift + value)
            else:
                scale = value if result.scale is None else result.scale * value
                result = result._replace(scale=scale, shift=result.shift and result.shift * value)
        else:
            result = Affine(Tensor.make(node.op, *(x.product for x in inputs)))
            if not (isinstance(node.op, Conv | MatMul) and node.dtype == FLOAT32 and node.inputs[1].value is not None):
                return result
        result = result._replace(origin=tuple(dict.fromkeys(result.origin + node.origin)))
        if node in readers:
            foldable.add(node)
            if is_step(readers[node]):
                return result
            foldable.remove(node)
        with coming_from(result.origin):
            return Affine(result.built())

    return graph.sweep(rule, lambda result: result.product)


def _is_per_feature(constant: Tensor, product: Tensor) -> bool:
    """Infinities are left alone: folded into the weights they would turn the sums into NaN."""
    if constant.value is None or not np.isfinite(constant.value).all():
        return False
    return constant.value.size == 1 or same(constant.shape, (*[1] * (product.rank - 1), product.shape[-1]))
