"""Shapes, joining and splitting"""

import tensorflow as tf

from tests.converters.sweep.forms import TYPES
from tests.converters.sweep.rows import Data, Index, Param, Row

ANY_RANK = (Data("a b c"), Data("a"), Data(""))
CUBE = Data("a b c")
LENGTHS = Data("3", values=lambda s, _: [2, s.rng.integers(9), 5])
SHAPE = Param([2, 3], [3, 1], [0, 2], [4], [])


def partitioned(x, parts):
    places = tf.dynamic_partition(tf.range(tf.shape(x)[0]), parts, 2)
    return tf.dynamic_stitch(places, [tf.negative(part) for part in tf.dynamic_partition(x, parts, 2)])


def reshaped(x, y, way):
    a, b, c = (tf.shape(x)[axis] for axis in range(3))
    if way == "twice":
        x = tf.reshape(x, [b, a, c])
        return tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], 1, tf.shape(x)[2]])
    shapes = {"flat": [a, -1], "by another": [tf.shape(y)[0], -1], "merged": [a * b, c], "kept": [a, b, 1, -1]}
    return tf.reshape(x, shapes.get(way, [c, a, b]))


def without_rank(x, rank):
    """As inside a loop whose state changes its shape."""
    x = tf.reshape(x, tf.shape(x)[:rank])
    return [
        *(x[0], x[:, 1:], x[..., -1], x[None, ..., ::-1, None], tf.slice(x, [0, 0, 0], [1, -1, 1]), tf.rank(x)),
        *(tf.concat([x, x], -1), tf.stack([x, x], -1), tf.squeeze(x[:1], 0), tf.gather(x, [0], axis=-1)),
        *(tf.pad(x, [[1, 0], [0, 0], [0, 2]]), tf.reverse(x, [-1]), tf.roll(x, 1, -1), tf.where(x > 0)),
        *(tf.linalg.band_part(x, 0, -1), tf.linalg.diag_part(x), tf.linalg.diag(x), tf.zeros_like(x)),
    ]


def rearranged_without_rank(x, y, rank, axis):
    x = tf.reshape(x, tf.shape(x)[:rank])
    signs = tf.cast(x[..., 0] > 0, tf.int32)
    places = tf.reshape(tf.range(tf.size(signs))[::-1], tf.shape(signs))
    image = tf.stack([x[:, 1:]] * 4, -1)
    return [
        *(tf.transpose(x), *tf.unstack(x, 2, -1), tf.gather(x, [1, 0], axis=axis), tf.math.cumprod(x, axis)),
        *(*tf.dynamic_partition(x, signs, 2), tf.dynamic_stitch([places], [x])),
        tf.math.unsorted_segment_sum(x, signs, 2),
        *(move(image, 2) for move in (tf.nn.space_to_depth, tf.nn.depth_to_space)),
        tf.raw_ops.Select(condition=tf.range(tf.shape(x)[0]) > 0, x=x, y=-x),
        *(tf.shape(z) for z in (tf.where(x > 0, y, -y), tf.where(y > 0, x, y), tf.pow(y, x))),
        tf.rank(tf.where(x > 0, y, -y)),
    ]


ROWS = [
    Row("Identity StopGradient Snapshot Shape Size", input=ANY_RANK),
    Row("Rank", input=ANY_RANK, types="float32 int64 bool"),
    Row("PreventGradient", input=ANY_RANK, message="", types="float32 int64"),
    Row("IdentityN ShapeN", input=[CUBE, Data("d"), Data("")], types="float32 int64 bool"),
    Row("EnsureShape", input=Data("a 2"), shape=([None, 2], [None, None])),
    Row("ZerosLike", x=ANY_RANK),
    # In a graph, TensorFlow itself folds these two types to zeros. tf.ones_like avoids the operation there.
    Row("OnesLike", x=ANY_RANK, types=" ".join(name for name in TYPES if name not in ("uint32", "uint64"))),
    Row("Fill", dims=SHAPE, value=Data("")),
    Row("Empty", shape=SHAPE, init=True),
    Row("Range", start=Param(0, 3, -7), limit=Param(3, 10, -7), delta=Param(1, 4, -2), types={"Tidx": "int32 int64"}),
    Row(
        "Range",
        label="of floats",
        call=lambda dtype, **bounds: tf.range(*(tf.cast(x, dtype) for x in bounds.values())),
        dtype=lambda s: s.T,
        start=Param(0.0, 0.1, -0.7, dtype="T"),
        limit=Param(0.3, 0.6, 1.0, 2.1, 4.2, -0.9, dtype="T"),
        delta=Param(0.1, 0.3, 0.7, 1.0, 0.25, -0.1, dtype="T"),
        types="float32 float64 float16 bfloat16",
    ),
    Row(
        "Range ListDiff",
        label="of constants",
        call=lambda x: (
            x + tf.size(tf.range(0.0, 300_000.1, 0.3, tf.float32)[x[0] % 2 :]),
            *(x[0] + part for part in tf.raw_ops.ListDiff(x=[5, 1, 5, 3], y=[3])),
        ),
        x=Data("2"),
        types="int32",
    ),
    Row("BroadcastTo", input=(Data("a 1"), Data("b"), Data("")), shape=Param(lambda s: [2, s.a, s.b])),
    Row("BroadcastArgs", s0=Param([2, 1, 3], [1], []), s1=Param([4, 1], [0, 3], [3], [])),
    Row(
        "Reshape",
        tensor=Data("a b 2"),
        shape=Param([-1], [-1, 2], [2, 1, -1], lambda s: [s.b, 2 * s.a], lambda s: [2, s.a, s.b]),
    ),
    Row("Reshape", label="of nothing", tensor=Data("3 0 a"), shape=Param([0, 5], [2, 0], [0, -1], [-1, 4], [0])),
    Row("Reshape", label="of one element", tensor=(Data(""), Data("1 1")), shape=Param([], [1], [-1, 1])),
    Row(
        "Reshape",
        label="to computed sizes",
        call=reshaped,
        x=CUBE,
        y=Data("b"),
        way=("flat", "by another", "merged", "rotated", "kept", "twice"),
    ),
    Row("ExpandDims", input=ANY_RANK, axis=Param(0, -1, 1, [-2])),
    Row(
        "Squeeze",
        call=tf.squeeze,
        input=Data("1 a 1 b"),
        axis=([0], [-2], [2, 0], [2, -2], None),
        types=" ".join(TYPES),
    ),
    Row("Transpose", x=(CUBE, Data("a 1 b")), perm=Param([0, 2, 1], [2, 0, 1], [1, 0, 2], [0, 1, 2], [-1, 0, -2])),
    Row("Transpose", label="reversed", call=lambda x: tf.transpose(x), x=ANY_RANK),
    Row("Tile", input=Data("a b"), multiples=Param([2, 1], [1, 3], [0, 2], [1, 1])),
    Row("ConcatV2", values=([Data("a b"), Data("a c")], [Data("a 0"), Data("a b"), Data("a 1")]), axis=Param(1, -1)),
    Row("Concat", values=[Data("a b"), Data("c b")], concat_dim=Param(0, -2)),
    Row("ConcatOffset", shape=[LENGTHS, LENGTHS, LENGTHS], concat_dim=Param(1, -2)),
    Row("Pack", values=([Data("a b")] * 3, [Data("a b")], [Data("")] * 2), axis=(0, -1, 1)),
    Row("Unpack", value=(Data("3 a 3"), Data("3")), num=3, axis=(0, -1, 2)),
    Row("Split", value=Data("6 a 6"), axis=Param(0, -1, 2), num_split=(2, 3, 1)),
    Row(
        "SplitV",
        value=Data("4 a 4"),
        size_splits=Param([1, 3], [-1, 1], [0, -1]),
        axis=Param(0, -1),
        num_split=2,
        types={"Tlen": "int32 int64"},  # TensorFlow aborts on constant sizes in int8
    ),
    Row("DynamicPartition", data=CUBE, partitions=(Index("a", 3), Index("a b", 3), Index("", 3)), num_partitions=3),
    Row(
        "DynamicStitch ParallelDynamicStitch",
        indices=[Index("a", "a", unique=True), Index("2 1", lambda s: s.a + 2, low=lambda s: s.a, unique=True)],
        data=[Data("a b"), Data("2 1 b")],
    ),
    Row("DynamicStitch DynamicPartition", label="of partitions", call=partitioned, x=CUBE, parts=Index("a", 2)),
    Row("Reshape", label="to an unknown rank", call=without_rank, x=CUBE, rank=Param(3)),
    Row(
        "Transpose Unpack GatherV2 Cumprod DynamicPartition Select SelectV2 Pow",
        label="of an unknown rank",
        call=rearranged_without_rank,
        x=Data("a 3 2"),
        y=Data("2"),
        rank=Param(3),
        axis=Param(1, -1),
    ),
    Row(
        "AsString",
        call=lambda x, width: tf.strings.to_number(tf.strings.as_string(x, width=width), tf.int64),
        x=Data("a b"),
        width=(-1, 4),
        types="int32 int64 int8 uint8 uint32",
        fallback=True,
        refused={"a width": lambda form: form.width > 0},
    ),
    Row(
        "AsString",
        label="of floats",
        call=lambda x: tf.strings.to_number(tf.strings.as_string(x, precision=2)),
        x=Data("a b"),
        refused={"any precision": lambda form: True},
    ),
    Row(
        "StringToNumber",
        call=lambda places, dtype: tf.strings.to_number(tf.gather(["12", "-7", " 3", "1700000001"], places), dtype),
        places=Index("a", 4),
        dtype=("float32", "float64", "int32", "int64"),
        fallback=True,
    ),
]
