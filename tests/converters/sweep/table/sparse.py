"""Sparse and ragged tensors, and sets"""

import numpy as np
import tensorflow as tf

from tests.converters.sweep.rows import Data, Index, Param, Row

TYPES = "float32 int32 int64 float16 uint8 bool"


def entries(*dense_shape, sort=True, rank=2):
    """The indices of `n` distinct entries. Those of a vector may have a lower `rank`."""

    def values(s, shape):
        flat = s.rng.choice(np.prod(dense_shape), shape[0] if shape else 1, replace=False)
        return np.stack(np.unravel_index(np.sort(flat) if sort else flat, dense_shape), 1).reshape(shape)

    return Data(["", "n", f"n {len(dense_shape)}"][rank], values=values, dtype="int64")


def splits(shape, total):
    def values(s, sizes):
        return [0, *np.sort(s.rng.integers(0, total(s) + 1, sizes[0] - 2)), total(s)]

    return Data(shape, values=values, dtype="Tsplits")


RAGGED = {
    "values": (Data("n"), Data("n b")),
    "inner": splits("r", lambda s: s.n),
    "outer": splits("4", lambda s: s.r - 1),
    "depth": (1, 2),
    "sizes": {"n": (1, 9), "r": (4, 6)},
    "types": {"T": TYPES, "Tsplits": "int64 int32"},
    "empty": "nb",
}


def ragged(values, inner, outer, depth):
    return tf.RaggedTensor.from_nested_row_splits(values, [outer, inner][-depth:])


def gathered(indices, **parts):
    result = tf.gather(ragged(**parts), indices)
    return [*result.nested_row_splits, result.flat_values]


def as_sparse(**parts):
    result = ragged(**parts).to_sparse()
    return result.indices, result.values, result.dense_shape


def as_dense(default, shape, by_row_ids, **parts):
    x = ragged(**parts)
    if by_row_ids:
        x = tf.RaggedTensor.from_nested_value_rowids(x.flat_values, x.nested_value_rowids())
    return x.to_tensor(default, shape=shape and [*shape, None, None][: x.shape.rank])


ROWS = [
    Row(
        "SparseToDense",
        sparse_indices=(entries(3, 4), entries(2, 2, 3), entries(7, rank=1), entries(7, rank=0)),
        output_shape=Param(
            lambda s: {2: [3, 4], 3: [2, 2, 3]}[s.sparse_indices.shape[1]] if s.sparse_indices.ndim == 2 else [7]
        ),
        sparse_values=(Data("n"), Data("")),
        default_value=Data(""),
    ),
    Row(
        "SparseReshape",
        input_indices=entries(2, 3, 4),
        input_shape=Param([2, 3, 4], [3, 4, 2**31]),
        new_shape=Param([-1, 4], [3, -1], [-1], [2, 1, -1, 2]),
    ),
    Row(
        "SparseReorder",
        input_indices=entries(2, 3, 2, sort=False),
        input_values=Data("n"),
        input_shape=Param([2, 3, 2]),
    ),
    Row(
        "SparseFillEmptyRows",
        indices=(entries(4, 3), entries(4, 3, sort=False)),
        values=Data("n"),
        dense_shape=Param([4, 3], [6, 5]),
        default_value=Data(""),
        sizes={"n": (1, 9)},
    ),
    Row(
        "SparseTensorDenseMatMul",
        a_indices=entries(3, 3, sort=False),
        a_values=Data("n"),
        a_shape=Param(lambda s: [3, 4] if s.adjoint_a else [4, 3]),
        b=Data(lambda s: "k 3" if s.adjoint_b else "3 k"),
    ),
    Row(
        "DenseToDenseSetOperation",
        set1=Data(lambda s: f"{s.rows} m"),
        set2=Data(lambda s: f"{s.rows} n"),
        set_operation=("intersection", "union", "a-b", "b-a"),
        vary={"rows": ("a", "a b")},
    ),
    Row(
        "RaggedRange",
        starts=(Data("a", -9, 9), Data("", -9, 9)),
        limits=(Data("a", -9, 9), Data("", -9, 9)),
        deltas=(Data("a", 1, 4), Data("", 1, 4), Data("a", -4, -1)),
    ),
    Row("RaggedGather", call=gathered, **RAGGED, indices=(Index("k", 3), Index("k j", 3))),
    Row("RaggedTensorToSparse", call=as_sparse, **RAGGED),
    Row(
        "RaggedTensorToTensor",
        call=as_dense,
        **RAGGED,
        default=Data(""),
        shape=(None, [None, 2], [7, 5], [2, None]),
        by_row_ids=(False, True),
    ),
]
