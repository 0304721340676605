"""Seeded calls of the ten core operators, in every form. Each form makes several calls that one export must serve."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import tensorflow as tf

ops = tf.raw_ops
NUMBERS = ["float32", "float64", "float16", "bfloat16", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
NUMBERS += ["uint64"]


@dataclass(frozen=True)
class Form:
    function: Callable  # of tensors, in the order of `draw`
    draw: Callable  # from a generator and a maker of data to the arguments of one call
    fixed: tuple[int, ...] = ()  # the arguments whose shapes never change
    on_cpu: bool = True  # whether TensorFlow has a kernel; if not, its XLA compiler gives the answer


def sizes(rng, count, low=1):
    return [int(size) for size in rng.integers(low, 6, count)]


def bias_add(rank, data_format):
    def draw(rng, data):
        shape = sizes(rng, rank)
        return data(shape), data([shape[1 if data_format == "NCHW" else -1]])

    return Form(lambda x, bias: ops.BiasAdd(value=x, bias=bias, data_format=data_format), draw)


def bias_add_grad(rank, data_format):
    return Form(
        lambda x: ops.BiasAddGrad(out_backprop=x, data_format=data_format), lambda rng, data: [data(sizes(rng, rank))]
    )


def batch_to_space(spatial=2, rest=1, block_size=None, index=np.int32):
    def draw(rng, data):
        block = index([block_size] * 2 if block_size else rng.integers(1, 4, spatial))
        space = sizes(rng, spatial)
        before = rng.integers(0, block * space // 2 + 1)
        crops = np.stack([before, rng.integers(0, block * space - before)], 1).astype(index)
        x = data([block.prod() * rng.integers(1, 3), *space, *sizes(rng, rest)])
        return (x, crops) if block_size else (x, crops, block)

    if block_size:
        return Form(lambda x, crops: ops.BatchToSpace(input=x, crops=crops, block_size=block_size), draw, (1,))
    return Form(lambda x, crops, block: ops.BatchToSpaceND(input=x, block_shape=block, crops=crops), draw, (1, 2))


def space_to_batch(spatial=2, rest=1, block_size=None, index=np.int32):
    def draw(rng, data):
        block = index([block_size] * 2 if block_size else rng.integers(1, 4, spatial))
        space, before = np.array(sizes(rng, spatial)), rng.integers(0, 3, spatial)
        pads = np.stack([before, -(space + before) % block + block * rng.integers(0, 2, spatial)], 1).astype(index)
        x = data([rng.integers(1, 4), *space, *sizes(rng, rest)])
        return (x, pads) if block_size else (x, pads, block)

    if block_size:
        return Form(lambda x, pads: ops.SpaceToBatch(input=x, paddings=pads, block_size=block_size), draw, (1,))
    return Form(lambda x, pads, block: ops.SpaceToBatchND(input=x, block_shape=block, paddings=pads), draw, (1, 2))


def concat(rank, count, version=2, index=np.int32):
    def draw(rng, data):
        shape, axis = sizes(rng, rank), rng.integers(-rank, rank)
        lengths = [*sizes(rng, count - 1, low=0), *sizes(rng, 1)]
        return index(axis), *(data([n if a == axis % rank else size for a, size in enumerate(shape)]) for n in lengths)

    if version == 1:
        return Form(lambda axis, *parts: ops.Concat(concat_dim=axis, values=parts), draw)
    return Form(lambda axis, *parts: ops.ConcatV2(values=parts, axis=axis), draw)


def depth_and_space(operation, data_format, block):
    def draw(rng, data):
        batch, rows, columns, depth = sizes(rng, 4)
        if operation == "DepthToSpace":
            depth *= block**2
        else:
            rows, columns = rows * block, columns * block
        shapes = {"NHWC": [rows, columns, depth], "NCHW": [depth, rows, columns]}
        return [data([batch, *shapes.get(data_format, [depth, rows, columns, 4])])]

    def function(x):
        x = tf.ensure_shape(x, [None] * 4 + [4]) if data_format == "NCHW_VECT_C" else x
        return getattr(ops, operation)(input=x, block_size=block, data_format=data_format)

    return Form(function, draw, on_cpu=data_format == "NHWC")


def stitch(index_ranks, row_rank, operation="DynamicStitch", repeats=True):
    def draw(rng, data):
        row, shapes = sizes(rng, row_rank), [sizes(rng, rank) for rank in index_ranks]
        counts = [int(np.prod(shape)) for shape in shapes]
        places = rng.choice(sum(counts) + 3, sum(counts), replace=repeats).astype(np.int32)
        indices = [
            part.reshape(shape) for part, shape in zip(np.split(places, np.cumsum(counts)), shapes, strict=False)
        ]
        return *indices, *(data([*shape, *row]) for shape in shapes)

    count = len(index_ranks)
    return Form(lambda *inputs: getattr(ops, operation)(indices=inputs[:count], data=inputs[count:]), draw)


def resize(**corners):
    def draw(rng, data):
        return data([rng.integers(1, 3), *rng.integers(1, 12, 2), rng.integers(1, 4)]), rng.integers(1, 20, 2, np.int32)

    return Form(lambda images, size: ops.ResizeBilinear(images=images, size=size, **corners), draw, (1,))


def split(rank, count, index=np.int32):
    def draw(rng, data):
        shape, axis, lengths = sizes(rng, rank), rng.integers(-rank, rank), sizes(rng, count, low=0)
        lengths[0] += 1
        shape[axis] = sum(lengths)
        if rng.random() < 0.6 and count > 1:
            lengths[rng.integers(count)] = -1
        return data(shape), index(lengths), np.int32(axis)

    return Form(
        lambda x, lengths, axis: ops.SplitV(value=x, size_splits=lengths, axis=axis, num_split=count), draw, (1,)
    )


def tile(rank, index=np.int32):
    def draw(rng, data):
        return data(sizes(rng, rank)), rng.choice(4, rank, p=[0.05, 0.35, 0.3, 0.3]).astype(index)

    return Form(lambda x, multiples: ops.Tile(input=x, multiples=multiples), draw, (1,))


# The first of each operator, which also stands for it in the tests of types.
MAIN = {
    "BiasAdd": bias_add(4, "NCHW"),
    "BiasAddGrad": bias_add_grad(4, "NHWC"),
    "BatchToSpace": batch_to_space(block_size=2),
    "SpaceToBatch": space_to_batch(block_size=3),
    "Concat": concat(3, 3, version=1),
    "DepthToSpace": depth_and_space("DepthToSpace", "NHWC", 2),
    "DynamicStitch": stitch([1, 2, 0], 1),
    "ResizeBilinear": resize(half_pixel_centers=True),
    "SplitV": split(3, 3),
    "Tile": tile(3),
}
OTHERS = {
    **{
        f"{name}-{layout}-{rank}": make(rank, layout)
        for (name, make), layout, rank in product(
            [("BiasAdd", bias_add), ("BiasAddGrad", bias_add_grad)], ["NHWC", "NCHW"], [2, 3, 5]
        )
        if (layout, rank) != ("NCHW", 2)  # which TensorFlow cannot trace
    },
    "BiasAdd-NHWC-4": bias_add(4, "NHWC"),
    "BiasAddGrad-NCHW-4": bias_add_grad(4, "NCHW"),
    **{
        f"{name}-{variant}": make()
        for name, both in [("BatchToSpace", batch_to_space), ("SpaceToBatch", space_to_batch)]
        for variant, make in {
            "int64": partial(both, block_size=4, index=np.int64),
            "ND-1": partial(both, 1, 0),
            "ND-2": partial(both, 2, 2, index=np.int64),
            "ND-3": partial(both, 3, 1),
        }.items()
    },
    "ConcatV2-1": concat(1, 2),
    "ConcatV2-4": concat(4, 5, index=np.int64),
    **{
        f"{operation}-{layout}-{block}": depth_and_space(operation, layout, block)
        for operation in ("DepthToSpace", "SpaceToDepth")
        for layout, block in [("NHWC", 3), ("NCHW", 2), ("NCHW", 3), ("NCHW_VECT_C", 2)]
    },
    "DynamicStitch-scalars": stitch([0, 0, 0], 0),
    "DynamicStitch-one": stitch([3], 2),
    "DynamicStitch-distinct": stitch([1, 1], 1, repeats=False),
    "ParallelDynamicStitch": stitch([2, 1], 1, "ParallelDynamicStitch", repeats=False),
    "ResizeBilinear-plain": resize(),
    "ResizeBilinear-corners": resize(align_corners=True),
    "SplitV-1": split(1, 1),
    "SplitV-4": split(4, 5, np.int64),
    "Tile-1": tile(1),
    "Tile-5": tile(5, np.int64),
}
FORMS = MAIN | OTHERS


def calls(form, dtype="float32", count=4, seed=0):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(tf.as_dtype(dtype).as_numpy_dtype)

    def data(shape):
        if dtype.kind in "iu":
            return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
        return rng.random(shape) < 0.5 if dtype.kind == "b" else rng.standard_normal(shape).astype(dtype)

    return [[np.asarray(x) for x in form.draw(rng, data)] for _ in range(count)]


def open_signature(form, arguments):
    """Every size unknown that may be."""
    shapes = [x.shape if n in form.fixed else [None] * x.ndim for n, x in enumerate(arguments)]
    return [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, arguments, strict=True)]


def tensorflow_results(form, arguments):
    tensors = list(map(tf.constant, arguments))
    try:
        results = (form.function if form.on_cpu else tf.function(form.function, jit_compile=True))(*tensors)
    except (tf.errors.NotFoundError, tf.errors.UnimplementedError):  # there is no kernel for this type
        results = tf.function(form.function, jit_compile=True)(*tensors)
    return [np.asarray(x) for x in tf.nest.flatten(results)]
