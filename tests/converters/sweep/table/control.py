"""Branches, loops and TensorArrays"""

from unittest import mock

import keras
import tensorflow as tf
from tensorflow.python.ops import control_flow_util, list_ops

from onnxcl.converters.graphs.frozen_files import GraphFile
from tests.converters.sweep.rows import Data, Index, Param, Row

ROWS = []
MATRIX = Data("a b")
TYPES = "float32 int32 int64 float16 float64 bool"


def row(operations, **keywords):
    """A row for the decorated function, named after it. It is traced, since an eager TensorArray has other rules."""

    def add(function):
        call = tf.function(function, reduce_retracing=True, autograph=False)
        ROWS.append(Row(operations, call=call, label=function.__name__.replace("_", " "), **keywords))

    return add


def array(x, size=0, is_shaped=False, **options):
    return tf.TensorArray(x.dtype, size, element_shape=x.shape if is_shaped else None, **options)


def repeated(turns, step, *states, shapes=None):
    """`step` gets the turn and the states."""
    loop = tf.while_loop(
        lambda i, _: i < turns,
        lambda i, states: (i + 1, tuple(step(i, *states))),
        (0, states),
        shapes and (tf.TensorShape([]), tuple(map(tf.TensorShape, shapes))),
    )
    return loop[1]


@row("StatelessIf", x=MATRIX, y=Data("c b"), p=Param(True, False), q=Param(3, 0), types=TYPES)
def shapes_and_nesting(x, y, p, q):
    def inner():
        return tf.cond(q > 0, lambda: (tf.concat([x, y], 0), y[:, :1]), lambda: (y, tf.zeros((2, 2), x.dtype)))

    chosen, other = tf.cond(p, lambda: (x, x), inner)
    return chosen, other, tf.shape(chosen), tf.cond(q > 0, lambda: x, lambda: tf.reshape(y, [-1]))[None][0]


@row("StatelessCase", x=MATRIX, index=Param(0, 1, 2, 3, -1, 7))
def switch(x, index):
    branches = [lambda: x + 1, lambda: x[:1], lambda: -x]
    return tf.switch_case(index, branches), tf.switch_case(index, branches[:1], tf.function(lambda: x * 2))


@row(
    "If Case While Assert PrintV2 StringFormat Print",
    x=MATRIX,
    n=Param(2, 0, 1),
    note="Assertions and prints do nothing.",
)
def assertions_and_prints(x, n):
    def noisy(y):
        tf.debugging.Assert(n >= 0, [n])
        tf.print("y is", y, output_stream="file:///dev/null")
        return tf.raw_ops.Print(input=y + 1, data=[n], first_n=0)

    y = tf.switch_case(n, [lambda: noisy(x), lambda: x])
    return repeated(n, lambda i, y: [noisy(y)], tf.cond(n > 0, lambda: noisy(y), lambda: y))


@row(
    "StatelessWhile",
    x=MATRIX,
    first=Param(0, 5, -2),
    last=Param(3, 0, 6, -4),
    most=Param(9, 2, 0),
    step=(1, 2, -1, -3),
    compare=("less", "less_equal"),
)
def counters(x, first, last, most, step, compare):
    def going(i, y):
        return getattr(tf, compare)(*((i, last) if step > 0 else (last, i)))

    def down(i, y):
        return i - 2, y + tf.cast(i, y.dtype)

    counted = tf.while_loop(going, lambda i, y: (i + step, y * 2), (first, x), maximum_iterations=most)
    return counted, tf.while_loop(lambda i, y: i >= last, down, (tf.cast(first, tf.int32), x))


@row("StatelessWhile", x=MATRIX, n=Param(3, 0, 1), types=TYPES)
def changing_shapes(x, n):
    def step(i, rows, square, count):
        return tf.concat([rows, x], 0), tf.transpose(square), count + tf.shape(rows)[0] * tf.shape(square)[1]

    return repeated(n, step, x, x, 0, shapes=([None, x.shape[1]], [None, None], []))


@row("StatelessWhile StatelessIf", x=Data("a b", low=-4, high=4), limit=Param(20.0, 0.0, 3.0), n=Param(4, 0, 7))
def autograph(x, limit, n):
    def program(x):
        total = tf.zeros(tf.shape(x)[1:])
        for i in tf.range(n):
            if i == 1:
                continue
            for line in x:
                total += tf.abs(line)
            if tf.reduce_sum(tf.floor(total)) > limit:
                break
        count = 0
        while limit > tf.cast(count * count, tf.float32):
            count += 1
        return total, count

    return tf.function(program)(x)


@row(
    "TensorListFromTensor TensorListGetItem TensorListReserve TensorListSetItem TensorListStack",
    x=(Data("a 3"), Data("b c")),
    types=TYPES,
    empty="a",
    note="With no elements to stack, the open sizes are 0, where TensorFlow raises an error.",
)
def map_fn(x):
    def halves(line):
        return line[::2], tf.map_fn(lambda y: tf.stack([y, line[0]]), line)

    return tf.map_fn(halves, x, fn_output_signature=(x.dtype, x.dtype)), tf.vectorized_map(lambda y: y[None], x)


@row("TensorListSetItem", x=MATRIX, y=Data("b"), reverse=(False, True), empty="b")
def scans_and_folds(x, y, reverse):
    fold = tf.foldr if reverse else tf.foldl
    return (
        tf.scan(tf.subtract, x, reverse=reverse),
        tf.scan(tf.add, x, y, reverse=reverse),
        fold(tf.subtract, x),
        fold(lambda a, b: a * 0.5 + b, x, y),
    )


@row("TensorListSetItem", x=Data("a 3"), n=Param(2, 0, 1), reverse=(False, True))
def keras_operations(x, n, reverse):
    ops = keras.ops
    return (
        ops.scan(lambda total, y: (total + y, total - y), tf.zeros(3), x, reverse=reverse),
        ops.fori_loop(0, n, lambda i, y: y * 2, x),
        ops.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y + 1), (0, x)),
        ops.map(ops.negative, x),
        ops.switch(n, [ops.negative, ops.abs], x),
    )


@row(
    "TensorListSetItem TensorListLength",
    x=(Data("3"), MATRIX),
    n=Param(2, 4, lambda s: int(s.x.ndim > 1)),
    size=(4, 0),
    is_shaped=(True, False),
    is_counted=(False, True),
)
def early_stops(x, n, size, is_shaped, is_counted):
    def step(i, y, rows):
        return i + 1, y * 1.5, rows.write(i, y)

    def going(i, y, rows):
        return i < n if is_counted else i * i < n * n

    rows = tf.while_loop(going, step, (0, x, array(x, size, is_shaped, dynamic_size=not size)))[2]
    return rows.stack(), list_ops.tensor_list_length(rows.flow)


@row(
    "TensorListSetItem TensorListGetItem",
    x=Data("a b"),
    places=Index("a", 6),
    is_shaped=(True, False),
    grows=(False, True),
    types=TYPES,
    empty="b",
)
def writes_in_any_order(x, places, is_shaped, grows):
    def step(i, once, twice, some):
        place, line = tf.gather(places, i), tf.gather(x, i)
        some = tf.cond(place > 2, lambda: some.write(place, line), lambda: some)
        return once.write(place, line), twice.write(place, line).write(5 - place, x[0]), some

    start = array(x[0], 0 if grows else 6, is_shaped, dynamic_size=grows, clear_after_read=False)
    once, twice, some = repeated(tf.size(places), step, start, start, start.write(1, x[-1]))
    return once.stack(), twice.stack(), some.write(0, x[0]).stack(), twice.read(places[0]), some.read(0)


@row(
    "TensorListGetItem TensorListGather",
    x=MATRIX,
    n=Param(3, 0, 1),
    picks=Index("c", lambda s: s.n + 2),
    is_shaped=(True, False),
)
def reads_of_own_writes(x, n, picks, is_shaped):
    def step(i, rows):
        return [rows.write(i + 2, rows.read(i) + rows.read(i + 1))]

    (rows,) = repeated(n, step, array(x, 5, is_shaped, clear_after_read=False).write(0, x).write(1, x * 2))
    return rows.stack(), rows.gather(picks), rows.read(n)


@row(
    "TensorListScatterIntoExistingList TensorListScatterV2 TensorListResize",
    x=MATRIX,
    places=Index("a", 7),
    size=Param(3, 9, 1),
    types=TYPES,
    empty="b",
)
def scatters(x, places, size):
    rows = array(x, 7).write(3, x[0]).scatter(places, x)
    fresh = list_ops.tensor_list_scatter(x, places, x.shape[1:])
    shorter = tf.raw_ops.TensorListResize(input_handle=array(x).unstack(x).flow, size=size)
    return rows.stack(), rows.size(), *(list_ops.tensor_list_stack(items, x.dtype) for items in (fresh, shorter))


@row("TensorListSplit TensorListConcatV2", x=Data("a 2"), cut=Index("", "a"), n=Param(3, 1), types=TYPES)
def elements_of_different_shapes(x, cut, n):
    def step(i, pieces, both):
        return pieces.write(n - 1 - i, x[:i]), both.write(i % 2, tf.concat([both.read(1), x[:1]], 0))

    both = array(x, 2, infer_shape=False).split(x, [cut, tf.shape(x)[0] - cut])
    pieces, changed = repeated(n, step, array(x, n, infer_shape=False), both)
    flipped = tf.reverse(pieces.concat()[::2], [-1])  # TensorFlow knows no rank here
    mixed = both.write(0, x[0])
    results = both.read(1), flipped, pieces.read(0), changed.concat(), mixed.read(0), mixed.read(1)
    return *results, array(x).unstack(x[None]).concat()


@row("EmptyTensorList TensorListPushBack TensorListPopBack", x=MATRIX, n=Param(2, 0, 4), is_shaped=(True, False))
def stacks(x, n, is_shaped):
    def step(i, pushed, popped):
        popped, top = list_ops.tensor_list_pop_back(popped, x.dtype)
        popped = list_ops.tensor_list_push_back(list_ops.tensor_list_push_back(popped, top * 2), top + 1)
        return list_ops.tensor_list_push_back(pushed, top), popped

    start = list_ops.tensor_list_push_back(list_ops.empty_tensor_list(x.shape if is_shaped else None, x.dtype), x)
    return [list_ops.tensor_list_stack(items, x.dtype) for items in repeated(n, step, start, start)]


@row(
    "RaggedTensorToVariant RaggedTensorFromVariant",
    x=Data("a"),
    cuts=Index("c", "a", sort=True, dtype="int64"),
    types="float32 int32",
)
def ragged_map_fn(x, cuts):
    def ragged(values, cuts):
        splits = tf.concat([[0], cuts, tf.shape(values, tf.int64)[:1]], 0)
        return tf.RaggedTensor.from_row_splits(values, splits, validate=False)

    rows = ragged(x, cuts)
    nested = tf.RaggedTensor.from_row_splits(rows, tf.stack([0, 1, rows.nrows()]), validate=False)
    doubled = tf.map_fn(lambda y: tf.concat([y, y[:1]], 0), rows)
    deeper = tf.map_fn(lambda y: y.with_values(-y.values), nested)
    sizes = tf.map_fn(tf.size, rows, fn_output_signature=tf.int32)
    return doubled.values, doubled.row_splits, deeper.flat_values, *deeper.nested_row_splits, sizes


def old(function, *tensors):
    """Through a frozen graph with the control flow of TensorFlow 1."""
    with tf.Graph().as_default() as graph, mock.patch.object(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False):
        inputs = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in tensors]
        outputs = [tf.identity(x).name for x in tf.nest.flatten(function(*inputs))]
    return GraphFile("old", graph.as_graph_def(), dict.fromkeys(x.name for x in inputs), outputs)(*tensors)


@row("Switch Merge Enter Exit NextIteration LoopCond", x=MATRIX, n=Param(3, 0, 1), p=Param(True, False))
def in_tensorflow_1(x, n, p):
    def program(x, n, p):
        def step(i, rows, count):
            rows = tf.cond(tf.equal(i, 1), lambda: rows, lambda: tf.concat([rows, x], 0))
            return rows, repeated(i, lambda j, count: [count + tf.shape(rows)[0]], count)[0]

        def shared():
            y = tf.exp(tf.tanh(x))
            return y + 1, tf.cond(p, lambda: y * 2, lambda: y)

        constant = tf.cond(p, lambda: 1.0, lambda: 2.0)
        pair = tf.cond(p, shared, lambda: (x, *repeated(n, lambda i, y: [y * 2], x)))
        return constant, pair, repeated(n, step, x, 0, shapes=([None, x.shape[1]], []))

    return old(program, x, n, p)


@row(
    "TensorArrayV3 TensorArrayWriteV3 TensorArrayReadV3 TensorArrayScatterV3 TensorArrayGatherV3 TensorArraySizeV3 "
    "TensorArraySplitV3 TensorArrayConcatV3",
    x=MATRIX,
    n=Param(3, 1),
    empty="b",
)
def arrays_in_tensorflow_1(x, n):
    def program(x, n):
        def step(i, rows):
            return [rows.write(i + 1, rows.read(i) * 2)]

        (grown,) = repeated(n, step, array(x, dynamic_size=True, clear_after_read=False).write(0, x))
        pieces = array(x, 2, infer_shape=False).split(x, [1, tf.shape(x)[0] - 1])
        return tf.map_fn(tf.negative, x), tf.scan(tf.subtract, x, reverse=True), grown.stack(), pieces.concat()

    return old(program, x, n)


_PEEPHOLE = Data("3", without="large huge special")
ROWS.append(
    Row(
        "LSTMBlockCell",
        x=Data("n a", without="large huge"),
        cs_prev=Data("n 3"),
        h_prev=Data("n 3", without="large huge"),
        w=Data(lambda s: [s.a + 3, 12], without="large huge"),
        wci=_PEEPHOLE,
        wcf=_PEEPHOLE,
        wco=_PEEPHOLE,
        b=Data("12"),
        forget_bias=(1.0, 0.0, -0.5),
        cell_clip=(-1.0, 0.5, 3.0, 0.0),
    )
)
