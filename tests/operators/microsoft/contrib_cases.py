"""Cases of onnxruntime's own operators. All of them are evaluated in NumPy, and those that run on the device too."""

import numpy as np
import onnx
import pytest

from onnxcl.errors import ModelError, UnsupportedError
from tests.operators.node_cases import Case, Fed, pack
from tests.support import assert_close, lower_whole, run_onnxcl, run_onnxruntime


def contrib(op, *inputs, **attributes):
    return Case(op, *inputs, domain="com.microsoft", **attributes)


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


def steps(dtype, *shape, seed=0):
    """Quantized values. Seven bits of them, which onnxruntime sums without saturating on any CPU."""
    low = -64 if dtype == np.int8 else 0
    return np.random.default_rng((seed, *shape)).integers(low, low + 128, shape).astype(dtype)


def evaluate(model, feed):
    """The lowerings' results, without the time that building kernels takes."""
    results = lower_whole(model, feed).evaluate(feed, {})
    return [results[output.name] for output in model.graph.output]


# The default suite has time for the kernels of a few cases only, which each file picks for a test of their own.
everywhere = pytest.mark.parametrize("run", [evaluate, pytest.param(run_onnxcl, marks=pytest.mark.slow)])


def assert_agree(run, *cases, peer=run_onnxruntime, tolerance=1e-5):
    model, feed = pack(cases, 21)
    _compare(cases, run(model, feed), peer(model, feed), tolerance)


def instead(*cases):
    """A peer that has onnxruntime run other nodes, which mean the same."""
    return lambda model, feed: run_onnxruntime(*pack(cases, 21))


def in_numpy(function):
    """A peer for what has no CPU kernel in onnxruntime. `function` takes a node's inputs and attributes."""

    def peer(model, feed):
        values = feed | {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
        results = []
        for node in model.graph.node:
            attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
            results += function(*map(values.get, node.input), **attributes)[: len(node.output)]
        return [y.astype(np.float32) for y in results]

    return peer


def assert_agree_in_halves(run, *cases, peer=run_onnxruntime):
    """Against the peer's float32 results from the same values."""
    halves = [_cast(case, np.float32, np.float16) for case in cases]
    expected = peer(*pack([_cast(case, np.float16, np.float32) for case in halves], 21))
    results = run(*pack(halves, 21))
    assert results[0].dtype == np.float16
    _compare(cases, results, [y.astype(x.dtype) for x, y in zip(results, expected, strict=True)], 2e-3)


def assert_refused(case, message):
    with pytest.raises(ModelError, match=message):
        evaluate(*pack([case], 21))


def assert_falls_back(case, message):
    with pytest.raises(UnsupportedError, match=message):
        run_onnxcl(*pack([case], 21))


def _compare(cases, results, expected, tolerance):
    owners = [case for case in cases for _ in range(case.outputs)]
    for case, ours, theirs in zip(owners, results, expected, strict=True):
        try:
            assert_close([ours], [theirs], tolerance)
        except AssertionError as error:
            error.add_note(f"case {cases.index(case)}: {case.op} {case.attributes}")
            raise


def _cast(case, old, new):
    def cast(x):
        if isinstance(x, Fed):
            return Fed(cast(x.value))
        return x.astype(new) if x is not None and x.dtype == old else x

    return Case(case.op, *map(cast, case.inputs), outputs=case.outputs, **case.attributes)
