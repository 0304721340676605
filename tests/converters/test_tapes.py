"""Gradient tapes, branches and random numbers inside a function on the device, against TensorFlow's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import onnxcl
from tests.converters.support import normal

slow = pytest.mark.slow
X = tf.constant(normal(3))


def assert_as_tensorflow(program, *arguments):
    """`program` gets a trainable variable and a frozen one before `arguments`."""

    def variables():
        return tf.Variable([0.5, -1.0, 2.0]), tf.Variable([1.5, 0.25, -0.5], trainable=False)

    ours, theirs = variables(), variables()
    expected = tf.nest.flatten(program(*theirs, *arguments))
    found = tf.nest.flatten(onnxcl.tf_function(lambda *x: program(*ours, *x), fallback="error")(*arguments))
    assert [x is None for x in found] == [x is None for x in expected]
    for mine, reference in zip([*found, *ours], [*expected, *theirs], strict=True):
        if reference is not None:
            np.testing.assert_allclose(mine, tf.convert_to_tensor(reference), rtol=1e-4, atol=1e-5)


def unrecorded_work(w, frozen, x):
    early = w * w
    with tf.GradientTape() as tape:
        inner = w * x
        with tape.stop_recording():
            hidden = inner * inner
        y = hidden * inner + early * w + tf.stop_gradient(inner) * w + frozen * frozen
    return tape.gradient(y, [w, frozen, x, early])


def watching(w, frozen, x):
    zeros = tf.zeros(3)
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        before = x * x
        tape.watch([x, frozen, zeros])
        y = before * x * frozen + w * w + (zeros + 2) * x
    filled = tape.gradient(y, w, unconnected_gradients="zero")
    return tape.gradient(y, {"w": w, "x": x, "frozen": frozen, "zeros": zeros}), filled


def intermediate_sources_and_seeds(w, frozen, x):
    with tf.GradientTape() as tape:
        first = w * x
        second = first * first + w
        targets = [second * first, tf.reduce_sum(second)]
    return tape.gradient(targets, [second, w, first], output_gradients=[first, tf.constant(2.0)])


def assignments(w, frozen, x):
    w.assign(w * x)
    with tf.GradientTape() as tape:
        y = w * w
        w.assign_add(y)
        frozen.assign(y)
        y = y * w * frozen
    return tape.gradient(y, w)


def nested_tapes(w, frozen, x):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = (w * x) ** 3
        slope = inner.gradient(y, x)
        penalty = slope * slope
    with tf.GradientTape() as later:
        z = slope * w
    return outer.gradient(penalty, w), later.gradient(z, w)


def custom_gradients(w, frozen, x):
    @tf.custom_gradient
    def reversed_(a):
        return a * a, lambda g: -g * a

    @tf.custom_gradient
    def scaled(a):
        return a * w, lambda g, variables: (g * 3, [g * a * 5])

    with tf.GradientTape() as tape:
        first = reversed_(w * x)
        y = tf.grad_pass_through(tf.round)(scaled(first) + first) * w
    return tape.gradient(y, [w, first])


def a_loop_and_a_reset(w, frozen, x):
    with tf.GradientTape(persistent=True) as outer:
        lost = w * w
        outer.reset()
        with tf.GradientTape() as inner:
            inner.watch(x)
            (y,) = tf.while_loop(lambda y: True, lambda y: [tf.tanh(y * w)], [x], maximum_iterations=3)
        z = inner.gradient(y, x) * lost
    return outer.gradient(z, outer.watched_variables())


def jacobians(w, frozen, x):
    with tf.GradientTape(persistent=True) as tape:
        rows = tf.stack([x * w, w])
        y = rows[:, :2] * rows[:, 1:]
    return tape.jacobian(y, [w, frozen]), tape.batch_jacobian(y, rows)


def branches(w, frozen, x):
    with tf.GradientTape() as tape:
        y = w * x
    gradient = tape.gradient(y, w)

    def taken():
        w.assign_sub(gradient)
        return tf.cond(x[0] > 99, lambda: frozen.assign(w) * 2, lambda: frozen.assign_add(w) * 3)

    return tf.cond(x[0] < 99, taken, lambda: w.assign(x) * 1)


@pytest.mark.parametrize(
    "program",
    [
        unrecorded_work,
        watching,
        intermediate_sources_and_seeds,
        assignments,
        nested_tapes,
        custom_gradients,
        branches,
        pytest.param(a_loop_and_a_reset, marks=slow),
        pytest.param(jacobians, marks=slow),
    ],
)
def test_a_tape_gives_the_gradients_of_what_it_recorded(program):
    assert_as_tensorflow(program, X)


def test_a_tape_outside_differentiates_a_gradient_inside():
    w = tf.Variable(3.0)

    @onnxcl.tf_function(fallback="error")
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = w * w * x * x
        return tape.gradient(y, x)

    with tf.GradientTape() as outside:
        found = slope(tf.constant(5.0))
    assert (found, outside.gradient(found, w)) == (2 * 9 * 5, 4 * 3 * 5)


def test_a_variable_may_be_drawn_in_the_first_trace():
    made = []

    @onnxcl.tf_function
    def scaled(x):
        if not made:
            made.append(tf.Variable(tf.random.uniform([3], 1, 2)))
        return x * made[0]

    np.testing.assert_array_equal(scaled(X), X * made[0])
    assert len({*made[0].numpy()}) == 3 and (made[0].numpy() >= 1).all()


def test_a_nested_function_keeps_no_trace_with_marks():
    w = tf.Variable(3.0)

    @tf.function
    def slope():
        with tf.GradientTape() as tape:
            y = w * w
        return tape.gradient(y, w)

    assert onnxcl.tf_function(lambda: slope())() == slope() == 6


def test_an_outer_tape_that_missed_the_inner_ones_work_is_refused():
    @onnxcl.tf_function
    def late(x):
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = x * x * x
        with tf.GradientTape() as outer:
            outer.watch(x)
            slope = inner.gradient(y, x)
        return outer.gradient(slope, x)

    with pytest.raises(onnxcl.UnsupportedError, match="outer tape before the inner"):
        late(X)


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"gradient_accumulation_steps": 2, "use_ema": True}, marks=slow)]
)
def test_a_hand_written_loop_trains_as_under_tf_function(settings):
    def train(compiled):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Conv2D(2, 3), keras.layers.Flatten()])
        optimizer, mean = keras.optimizers.Adam(0.1, **settings), keras.metrics.Mean()

        @compiled
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x, training=True) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            mean.update_state(loss)
            return loss

        return [*(step(normal(2, 4, 4, 1) + n) for n in range(3)), mean.result(), *model.weights, *optimizer.variables]

    for ours, theirs in zip(train(onnxcl.tf_function(fallback="error")), train(tf.function), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-6)


@slow
def test_a_linear_system_has_tensorflows_gradient():
    def program(w, frozen, x):
        with tf.GradientTape() as tape:
            matrix = tf.stack([w * [0, 1, 1], frozen * w, w * w])
            y = tf.linalg.solve(matrix, x[:, None]) * tf.linalg.inv(matrix, adjoint=True)
        return y, tape.gradient(y, w)

    assert_as_tensorflow(program, X)


@slow
def test_a_variable_may_change_in_part():
    def program(w, frozen, x):
        w[1:].assign(w[:2] * x[0])
        w[-1].assign(x[1] + w[2])
        frozen.scatter_add(tf.IndexedSlices(x, tf.constant([2, 0, 2])))
        frozen.scatter_max(tf.IndexedSlices(x[:1] + 9, tf.constant([1])))
        frozen.scatter_nd_sub([[0], [0]], w[:2])
        with tf.GradientTape() as tape:
            y = w * w * frozen
        w.scatter_nd_update([[1]], x[:1])
        return tape.gradient(y, w)

    assert_as_tensorflow(program, X)


@slow
def test_only_the_branch_that_is_taken_assigns_however_it_is_written():
    def program(w, frozen, x):
        def changing(amount):
            return lambda: tf.identity(frozen.assign_add(slope * amount))

        with tf.GradientTape() as tape:
            y = w * w * x
        slope, one = tape.gradient(y, w), tf.cast(x[0] == x[0], tf.int32)
        for threshold in (0, 1):
            if one > threshold and one < 5:
                w[:1].assign(w[:1] + 1)
            else:
                w.assign_sub(slope if one > 0 else x)
        listed = [tf.switch_case(index, [changing(1), changing(2), changing(4)]) for index in (one, one - 2)]
        numbered = tf.switch_case(one + 1, {0: changing(8), 1: changing(16)}, default=changing(32))
        return listed, numbered, tf.case([(one > 1, changing(64)), (one > 0, changing(128))], default=changing(256))

    assert_as_tensorflow(program, X)


@slow
def test_unseeded_numbers_have_their_distributions_and_are_fresh_in_each_call():
    count = 20_000

    @onnxcl.tf_function(fallback="error")
    def draw():
        return (
            tf.random.uniform([count], 2, 4),
            tf.random.uniform([count], 2, 4),
            tf.random.normal([count], 1, 2),
            tf.random.truncated_normal([count]),
            tf.random.uniform([count], 0, 4, tf.int32),
            tf.random.categorical(tf.math.log([[0.1, 0.9]]), count)[0],
            tf.random.shuffle(tf.range(50)),
            tf.random.uniform([9], seed=1) - tf.random.uniform([9], seed=1),
        )

    keras.utils.set_random_seed(0)
    first, second = ([x.numpy() for x in draw()] for _ in range(2))
    moments = [(3, 3**-0.5), (3, 3**-0.5), (1, 2), (0, 0.8796), (1.5, 1.25**0.5), (0.9, 0.3)]
    for x, other, (mean, deviation) in zip(first, second, moments, strict=False):
        assert (x.mean(), x.std()) == pytest.approx((mean, deviation), abs=5 * deviation / count**0.5)
        assert abs(np.corrcoef(x, other)[0, 1]) < 5 / count**0.5
    assert abs(np.corrcoef(first[0], first[1])[0, 1]) < 5 / count**0.5
    assert np.abs(first[3]).max() <= 2
    assert sorted(first[6]) == list(range(50)) != list(first[6]) != list(second[6])
    assert not first[7].any()


@slow
@pytest.mark.parametrize("blank", [0, 2, -1])
def test_the_ctc_loss_and_its_gradient_are_tensorflows(blank):
    def program(w, frozen, logits, labels):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            loss = tf.nn.ctc_loss(labels, logits, [3, 2, 0, 1], [6, 4, 3, 1], blank_index=blank)
        return loss, tape.gradient(loss, logits)

    assert_as_tensorflow(
        program, tf.constant(normal(6, 4, 5)), tf.constant([[1, 1, 3], [3, 1, 0], [0, 0, 0], [3, 0, 0]])
    )


@slow
def test_the_ctc_loss_of_sparse_labels_and_its_gradient_are_tensorflows():
    def program(w, frozen, logits, labels):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            lengths = tf.constant([[6], [4], [3], [5]]), tf.constant([[3], [2], [1], [3]])
            first = tf.keras.backend.ctc_batch_cost(tf.cast(labels, tf.float32), tf.nn.softmax(logits), *lengths)
            second = tf.compat.v1.nn.ctc_loss(tf.sparse.from_dense(labels), logits, [6] * 4, time_major=False)
        return first, second, tape.gradient([first, second], logits)

    labels = tf.constant([[1, 1, 3], [3, 0, 2], [0, 2, 0], [3, 99, 99]])
    assert_as_tensorflow(program, tf.constant(normal(4, 6, 5)), labels)
