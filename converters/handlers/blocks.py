"""Moving blocks between the spatial axes and the batch or the channels. Each is a transposition between reshapes."""

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("BatchToSpace")
def batch_to_space(x: Value, crops: Value, *, block_size: int) -> Value:
    return batch_to_space_nd(x, x.constant([block_size] * 2), crops)


@translates("SpaceToBatch")
def space_to_batch(x: Value, paddings: Value, *, block_size: int) -> Value:
    return space_to_batch_nd(x, x.constant([block_size] * 2), paddings)


@translates("BatchToSpaceND")
def batch_to_space_nd(x: Value, block: Value, crops: Value) -> Value:
    count, block = _block_axes(block), block.cast(np.int64)
    batch, space, rest = x.size(0) / block.product(), x.sizes(1, count + 1), x.sizes(count + 1)
    pairs = [axis for number in range(count) for axis in (count + 1 + number, number)]
    order = count, *pairs, *range(2 * count + 1, x.rank + count)
    whole = x.reshape(block, batch, space, rest).transpose(*order).reshape(batch, space * block, rest)
    before, after = _margins(crops, count)
    end = space * block - after
    return whole.apply("Slice", before.refusing(_below_zero(end - before)), end, list(range(1, count + 1)))


@translates("SpaceToBatchND")
def space_to_batch_nd(x: Value, block: Value, paddings: Value) -> Value:
    count, block = _block_axes(block), block.cast(np.int64)
    before, after = _margins(paddings, count)
    batch, space, rest = x.size(0), (x.sizes(1, count + 1) + before + after) / block, x.sizes(count + 1)
    untouched = [0] * (x.rank - count - 1)
    padded = x.apply("Pad", x.vector(0, before, *untouched, 0, after, *untouched))
    pairs = [sizes.entry(number) for number in range(count) for sizes in (space, block)]
    order = *range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, x.rank + count)
    return padded.reshape(batch, *pairs, rest).transpose(*order).reshape(batch * block.product(), space, rest)


def _block_axes(block: Value) -> int:
    if (count := block.shape[0]) is None:
        raise ValueError("the length of its block_shape is unknown")
    return count


def _margins(pairs: Value, count: int) -> tuple[Value, Value]:
    ends = pairs.cast(np.int64).reshape(2 * count)
    ends = ends.refusing(_below_zero(ends))
    if (known := ends.known) is not None:
        return ends.constant(known[::2]), ends.constant(known[1::2])
    return ends.apply("Slice", [0], [2 * count], [0], [2]), ends.apply("Slice", [1], [2 * count], [0], [2])


def _below_zero(x: Value) -> Value:
    return x.at_least(0) - x


@translates("DepthToSpace")
def depth_to_space(x: Value, *, block_size: int, data_format: str = "NHWC") -> Value:
    b = block_size
    if data_format == "NHWC":
        batch, rows, columns, depth = map(x.size, range(4))
        blocks = x.reshape(batch, rows, columns, b, b, depth / b**2).transpose(0, 1, 3, 2, 4, 5)
        return blocks.reshape(batch, rows * b, columns * b, depth / b**2)
    # NCHW_VECT_C has the last four of its channels on a fifth axis, which just comes along.
    rank = 5 if data_format == "NCHW_VECT_C" else 4
    batch, depth, rows, columns, *vector = map(x.size, range(rank))
    blocks = x.reshape(batch, b, b, depth / b**2, rows, columns, *vector)
    blocks = blocks.transpose(0, 3, 4, 1, 5, 2, *range(6, rank + 2))
    return blocks.reshape(batch, depth / b**2, rows * b, columns * b, *vector)


@translates("SpaceToDepth")
def space_to_depth(x: Value, *, block_size: int, data_format: str = "NHWC") -> Value:
    b = block_size
    if data_format == "NHWC":
        batch, rows, columns, depth = map(x.size, range(4))
        blocks = x.reshape(batch, rows / b, b, columns / b, b, depth).transpose(0, 1, 3, 2, 4, 5)
        return blocks.reshape(batch, rows / b, columns / b, depth * b**2)
    rank = 5 if data_format == "NCHW_VECT_C" else 4
    batch, depth, rows, columns, *vector = map(x.size, range(rank))
    blocks = x.reshape(batch, depth, rows / b, b, columns / b, b, *vector)
    blocks = blocks.transpose(0, 3, 5, 1, 2, 4, *range(6, rank + 2))
    return blocks.reshape(batch, depth * b**2, rows / b, columns / b, *vector)
