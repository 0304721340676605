"""Sparse tensors, which are indices, values and a shape, and operations on sets, whose results are sparse."""

import numpy as np

from onnxcl.converters.handlers.reductions import greatest
from onnxcl.converters.handlers.scattering import invert_permutation
from onnxcl.converters.handlers.segments import checked_rows, fold_segments, segment_sizes
from onnxcl.converters.handlers.shapes import strides
from onnxcl.converters.handlers.sorting import ascending
from onnxcl.converters.handlers.values import Value, translates


def packed(values: Value, is_kept: Value) -> list[Value]:
    """The sparse tensor in which the kept values close ranks along the last axis."""
    ones = is_kept.cast(np.int64)
    places = is_kept.apply("NonZero").transpose(1, 0)
    ranks = ones.apply("CumSum", -1, exclusive=1).apply("GatherND", places).unsqueeze(1)
    indices = places.apply("Slice", [0], [-1], [1]).apply("Concat", ranks, axis=1)
    width = greatest(ones.apply("ReduceSum", [-1]).reshape(-1))
    return [indices, values.apply("GatherND", places), values.vector(values.sizes(0, -1), width)]


def shifted(x: Value, first: Value | float) -> Value:
    """Each element's predecessor along the last axis."""
    return x.apply("Pad", [1, 0], first, [-1]).apply("Slice", [0], [-1], [-1])


@translates("SparseToDense")
def sparse_to_dense(indices: Value, shape: Value, values: Value, default: Value) -> Value:
    """A vector's indices may be a vector or a scalar, and one value may serve them all."""
    shape = shape.cast(np.int64)
    count = indices.vector(indices.sizes(), 1).entry(0)
    indices = indices.cast(np.int64).reshape(count, shape.sizes())
    checked = indices.checked_indices(shape)
    return default.reshape().apply("Expand", shape).apply("ScatterND", checked, values.apply("Expand", count))


@translates("SparseReshape")
def sparse_reshape(indices: Value, shape: Value, asked: Value) -> list[Value]:
    new_shape = (asked < 0).where(shape.product() / abs(asked).product().at_least(1), asked)
    quotients = (indices * strides(shape)).apply("ReduceSum", [1]) / strides(new_shape).at_least(1)
    return [quotients - shifted(quotients, 0) * new_shape, new_shape]


@translates("SparseReorder")
def sparse_reorder(indices: Value, values: Value, _shape: Value) -> list[Value]:
    """Unique ranks whole rows, whereas a flat index could overflow."""
    _, _, ranks, _ = indices.several(4, "Unique", axis=0)
    _, order = ascending(ranks)
    return [indices.apply("Gather", order), values.apply("Gather", order)]


@translates("SparseFillEmptyRows")
def fill_empty_rows(indices: Value, values: Value, shape: Value, default: Value) -> list[Value]:
    """The results are in the order of their rows. The last one tells where each given entry went."""
    is_empty = segment_sizes(indices.pick(0, axis=1), shape.entry(0)).equal(0)
    empty_rows = is_empty.apply("NonZero").transpose(1, 0)
    added = empty_rows.apply("Pad", shape.vector(0, 0, 0, shape.sizes() - 1))
    all_indices = indices.apply("Concat", added, axis=0)
    all_values = values.apply("Concat", default.apply("Expand", empty_rows.size(0)), axis=0)
    _, order = ascending(all_indices.pick(0, axis=1))
    destinations = invert_permutation(order).part(0, values.sizes())
    return [all_indices.apply("Gather", order), all_values.apply("Gather", order), is_empty, destinations]


@translates("SparseTensorDenseMatMul")
def sparse_product(
    indices: Value, values: Value, shape: Value, dense: Value, *, adjoint_a: int = 0, adjoint_b: int = 0
) -> Value:
    outer, inner = (1, 0) if adjoint_a else (0, 1)
    rows = checked_rows(dense.transpose(1, 0) if adjoint_b else dense, indices.pick(inner, axis=1))
    terms = values.widened().unsqueeze(1) * rows.widened()
    return fold_segments("add", 0, terms, indices.pick(outer, axis=1), shape.entry(outer)).cast(dense.dtype)


@translates("DenseToDenseSetOperation")
def set_operation(a: Value, b: Value, *, set_operation: str) -> list[Value]:
    """Sorted together, equal elements form a run in which those of the first set come first."""
    if set_operation == "a-b":
        a, b = b, a
    values, places = ascending(a.cast(np.int64).apply("Concat", b.cast(np.int64), axis=-1))
    opens_run = places.size(-1).count_up().equal(0) | ~values.equal(shifted(values, 0))
    is_second = places >= a.size(-1)
    if set_operation == "union":
        is_kept = opens_run
    elif set_operation == "intersection":
        is_kept = is_second & ~opens_run & (shifted(places, 0) < a.size(-1))
    else:
        is_kept = is_second & opens_run
    indices, kept, shape = packed(values, is_kept)
    return [indices, kept.cast(a.dtype), shape]
