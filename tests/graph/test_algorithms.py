"""Each algorithm against NumPy: by its NumPy rules, and by kernels compiled once for symbolic sizes."""

import numpy as np
import pytest

from onnxcl.compiler import compile_graph
from onnxcl.graph.algorithms import cumulative, random_bits, scan, scatter, sort
from onnxcl.graph.dims import recording, size_symbol
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import building
from onnxcl.graph.primitives import Input
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.plan.target import Options
from onnxcl.runtime.executable import Executable
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.weights import Weights
from tests.support import assert_close

RANDOM = np.random.default_rng(0)
pytestmark = pytest.mark.parametrize("backend", ["cpu", "gpu"])


def compare(backend, function, make_inputs, expected, lengths):
    """The first axis of every input has the symbolic length."""
    device, n = open_context(choose_device()), size_symbol("n", lengths[0])
    with recording() as guards:
        with building():
            inputs = [Tensor.make(Input(f"x{i}", (n, *x.shape[1:]), x.dtype)) for i, x in enumerate(make_inputs(2))]
            graph = Graph({f"y{i}": y for i, y in enumerate(function(*inputs))})
        plan = compile_graph(graph, device.target(Options(backend=backend)), ("n",))
    executable = Executable(plan, device, None, Weights(), str)
    for length in lengths:
        assert all(guard.holds({"n": length}) for guard in guards)
        feed = {f"x{i}": x for i, x in enumerate(make_inputs(length))}
        assert_close(graph.evaluate(feed, {"n": length}).values(), expected(*feed.values()))
        assert_close(executable.run(executable.frame({"n": length}), feed).values(), expected(*feed.values()))


def test_a_scan_carries_values_and_keeps_those_asked_for(backend):
    w = RANDOM.standard_normal((6, 6), np.float32) / 3

    def function(x):
        inputs = x @ constant(w)

        def step(iteration, values):
            return [
                (values[0] @ constant(w) + inputs.gather(0, iteration)).map("tanh"),
                values[2],
                values[1] + values[0],
            ]

        first = x.gather(0, constant(0))
        return scan(step, [first, first, first * 2], x.shape[0], keep=[0])

    def expected(x):
        h, a, b, history = x[0], x[0], x[0] * 2, []
        for row in x:
            h, a, b = np.tanh(h @ w + row @ w), b, a + h
            history.append(h)
        return [np.stack(history), a, b]

    compare(backend, function, lambda n: [RANDOM.standard_normal((n, 5, 6), np.float32)], expected, (4, 7, 2))


def test_a_running_sum_spans_blocks(backend):
    def function(x):
        return [cumulative("add", x, 0), cumulative("max", x, 1), cumulative("add", x, 0, exclusive=True)]

    def expected(x):
        return [x.cumsum(0), np.maximum.accumulate(x, 1), x.cumsum(0) - x]

    compare(backend, function, lambda n: [RANDOM.integers(-9, 9, (n, 3))], expected, (100, 33, 1024))


def test_sorting_is_stable_and_puts_nan_last(backend):
    def expected(x):
        down = np.argsort(-np.nan_to_num(x, nan=99), 0, stable=True)
        return [np.sort(x, 0), np.argsort(x, 0, stable=True), np.take_along_axis(x, down, 0), down]

    def inputs(n):
        return [RANDOM.choice(np.float32([np.nan, -2, 0, 1, 2.5, 7]), (n, 3))]

    compare(backend, lambda x: [*sort(x, 0), *sort(x, 0, descending=True)], inputs, expected, (10, 2, 64, 333))


def test_a_scatter_applies_repeated_indices_in_order(backend):
    table = np.arange(96, dtype=np.float32).reshape(3, 2, 16)

    def function(i, j, updates):
        return [scatter(constant(table), [i, j], updates, fold) for fold in (None, "add")]

    def expected(i, j, updates):
        last, total = table.copy(), table.copy()
        for place in range(len(i)):
            last[i[place], j[place]] = updates[place]
            total[i[place], j[place]] += updates[place]
        return [last, total]

    def inputs(n):
        return [RANDOM.integers(-3, 3, n), RANDOM.integers(0, 2, n), RANDOM.standard_normal((n, 16), np.float32)]

    compare(backend, function, inputs, expected, (4, 50))


def test_random_bits_are_even_and_fresh_and_a_seed_repeats_them(backend):
    with building():
        graph = Graph({"a": random_bits([4096]), "b": random_bits([4096], 7), "c": random_bits([4096], 7)})
    device = open_context(choose_device())
    plan = compile_graph(graph, device.target(Options(backend=backend)))
    sessions = [Executable(plan, device, None, Weights(), str) for _ in range(2)]
    first, second, other = (x.run(x.frame({}), {}) for x in (sessions[0], *sessions))
    assert_close([first["b"]], [other["b"]])
    draws = np.stack([*first.values(), *second.values(), other["a"]])
    assert len(np.unique(draws)) > draws.size - 5
    assert np.abs((draws.reshape(-1, 1) >> np.arange(32) & 1).mean(0) - 0.5).max() < 0.02  # nearly 7 deviations
