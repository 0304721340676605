"""Slicing, padding, gathering and scattering"""

import keras
import numpy as np
import tensorflow as tf

from tests.converters.sweep.rows import Data, Index, Param, Row

CUBE = Data("a b c")
SUBSCRIPTS = {
    "plain": lambda x, i, j: (x[:, i:j], x[i:], x[..., :j], x[-2:0], x[:, :, 1:-1], x[...]),
    "single": lambda x, i, j: (x[-1], x[:, 0, -1], x[..., i % 2 - 1], x[0, j:, -1]),
    "strided": lambda x, i, j: (x[i:j:2], x[:, i:j:-1], x[..., i::-2], x[:j:-1], x[::-1, ::3]),
    "new axes": lambda x, i, j: (x[None, ..., i:, None], x[:, None, 0, None], x[0, None, ..., None, -1]),
}
BOUNDS = Param([0, 1, -1], [-1, 0, 0], [2, -2, 1], [9, -9, 3], [-9, 9, -3])
STRIDED = dict(
    begin=BOUNDS,
    end=BOUNDS,
    strides=Param([1, 1, 1], [2, -1, 1], [-1, 3, -2]),
    begin_mask=(0, 1, 6),
    end_mask=(0, 3, 4),
    ellipsis_mask=(0, 1, 2),
    new_axis_mask=(0, 2, 5),
    shrink_axis_mask=(0, 1, 6),
)
PADDINGS = Param([[1, 2], [0, 0]], [[0, 1], [1, 1]], [[2, 0], [3, 2]], [[0, 0], [0, 0]])
NEGATIVE = "A negative index counts from the end, where TensorFlow raises an error."
POLICY = ("", "ERROR", "IGNORE")


def sliced(s, x):
    return tf.raw_ops.StridedSlice(input=x, **{name: getattr(s, name) for name in STRIDED}).shape


def vectors(shape):
    """Index vectors into axes of the sizes a and b, and a little beyond them if bad ones are to be ignored."""

    def values(s, sizes):
        beyond = s.bad_indices_policy == "IGNORE"
        return s.rng.integers(-beyond, np.array([s.a, s.b][: sizes[-1]], int) + beyond, sizes)

    return Data(shape, values=values)


def updated(s):
    return {(2, 1): "n b c", (2, 2): "n c", (3, 2): "n m c"}[s.indices.ndim, s.indices.shape[-1]]


VECTORS = (vectors("n 1"), vectors("n 2"), vectors("n m 2"))
SCATTERED = dict(indices=VECTORS, updates=Data(updated), bad_indices_policy=POLICY)


ROWS = [
    Row(
        "Slice",
        input=CUBE,
        begin=Param([0, 2, 0], [0, 0, 1], [0, 3, 2]),
        size=Param([-1, -1, 1], [1, 1, -1], [1, 0, 1]),
        sizes=dict(b=(4, 6), c=(3, 5)),
        note="A slice that runs past the end is cut short, where TensorFlow raises an error.",
    ),
    Row("Slice", label="of a scalar", input=Data(""), begin=Param([]), size=Param([]), types="float32"),
    Row("StridedSlice", input=CUBE, **STRIDED),
    Row(
        "StridedSlice",
        label="by subscripts",
        call=lambda x, i, j, way: SUBSCRIPTS[way](x, i, j),
        x=CUBE,
        i=Param(1, -1, -3, 9, -9),
        j=Param(3, 0, -2, 9, -9),
        way=tuple(SUBSCRIPTS),
    ),
    Row(
        "TensorStridedSliceUpdate",
        input=CUBE,
        **{name: Param(*x.alternatives, constant=True) if isinstance(x, Param) else x for name, x in STRIDED.items()},
        value=(Data(lambda s: sliced(s, s.input)), Data("")),
    ),
    Row(
        "StridedSliceGrad",
        shape=Param([3, 4, 2], [2, 1, 5]),
        **STRIDED,
        dy=Data(lambda s: sliced(s, tf.zeros(s.shape))),
    ),
    Row(
        "XlaDynamicUpdateSlice",
        call=lambda x, block, start: keras.ops.slice_update(x, start, block),
        x=Data("a b 3"),
        block=(Data("a c 3"), Data("1 c 2")),
        start=Param([0, 1, 0], [0, 0, 1], [2, 9, -1]),
        sizes=dict(b=(3, 6), c=(1, 3)),
        types="float32 float16 int32 bool",
    ),
    Row("ReverseV2", tensor=(CUBE, Data("a")), axis=Param([0], [-1], [2, 0], [])),
    Row(
        "Reverse",
        tensor=CUBE,
        dims=Param([True, False, True], [False] * 3),
        refused={"axes that arrive at run time": lambda form: form.at_run_time("dims")},
    ),
    Row(
        "ReverseSequence", input=CUBE, seq_lengths=Index("a", lambda s: min(s.b, s.c) + 1), seq_dim=(1, 2), batch_dim=0
    ),
    Row(
        "ReverseSequence",
        label="time first",
        input=CUBE,
        seq_lengths=Index("c", lambda s: s.a + 1),
        seq_dim=0,
        batch_dim=2,
    ),
    Row(
        "Roll",
        input=CUBE,
        vary=dict(shape=([], [1], [2])),
        shift=Param(*(lambda s, n=n: np.resize([n, 2], s.shape) for n in (1, -2, 0, 13, -7))),
        axis=Param(*(lambda s, n=n: np.resize([n, 0], s.shape) for n in (0, 1, -1))),
        refused={"axes that arrive at run time": lambda form: form.at_run_time("axis")},
    ),
    Row("Pad", input=Data("a b"), paddings=PADDINGS),
    Row("Pad", label="of a scalar", input=Data(""), paddings=Param(np.zeros((0, 2))), types="float32"),
    Row("PadV2", input=Data("a b"), paddings=PADDINGS, constant_values=Data("")),
    Row("MirrorPad", input=Data("a b"), paddings=PADDINGS, sizes=dict(a=(2, 5), b=(3, 6))),
    Row("Gather", params=CUBE, indices=(Index("n", "a"), Index("n m", "a"), Index("", "a"))),
    Row(
        "GatherV2",
        params=CUBE,
        indices=(Index("n", 3), Index("n m", 3), Index("", 3)),
        axis=Param(0, 1, -1),
        batch_dims=0,
        note=NEGATIVE,
        sizes=dict.fromkeys("abc", (3, 5)),
    ),
    Row(
        "GatherV2",
        label="in batches",
        params=Data("a b 3 4"),
        indices=(Index("a b n", 3), Index("a b", 3), Index("a b n m", 3)),
        axis=Param(2, 3, -1, -2),
        batch_dims=(2, 1, -1),
        types={"Tparams": "float32 int64 bool"},
        refused={"`batch_dims` and an axis that arrives at run time": lambda form: form.at_run_time("axis")},
    ),
    Row("GatherNd", params=CUBE, indices=(*VECTORS, vectors("2")), bad_indices_policy=POLICY, note=NEGATIVE),
    Row("ScatterNd", **SCATTERED, shape=Param(lambda s: [s.a, s.b, s.c]), note=NEGATIVE),
    Row(
        "TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin",
        tensor=CUBE,
        **SCATTERED,
    ),
    Row(
        "TensorScatterMax TensorScatterMin",
        label="of single elements",
        tensor=Data("a b"),
        indices=vectors("n 2"),
        updates=Data("n"),
        bad_indices_policy=("",),
        types="float32 float16",
    ),
    Row("InvertPermutation", x=Index("a", "a", unique=True)),
    Row("Where", condition=(CUBE, Data("a"))),
    Row("ListDiff", x=Data("a"), y=Data("b"), sizes=dict(a=(4, 12))),
    Row("UnravelIndex", indices=(Index("a", 24), Index("", 24)), dims=Param([4, 6], [2, 3, 5], [30], [1, 24])),
]
