"""Sorting, selecting, scattering and suppressing, on each backend and at lengths that reach each of their paths."""

import ml_dtypes
import numpy as np
import pytest

import onnxcl
from onnxcl.graph.dims import recording
from tests.backends import on_backends
from tests.operators.packing import Case, Fixed, integers, normal, pack
from tests.support import assert_close, lower_whole, open_session, run_onnxcl, run_onnxruntime

RANDOM = np.random.default_rng(0)


def ranked(x, count, largest):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, stable=True)[..., :count]
    return [np.take_along_axis(x, order, -1), order]


def rows_to_rank(length):
    """Without ties, with many, ascending, descending, and all equal."""
    x = normal(length)
    return np.stack([x, x.round(1), np.sort(x), -np.sort(x), 0 * x])


def suppression(classes, count, limit, least=None, extent=20):
    corners = RANDOM.uniform(0, extent, (2, count, 2))
    boxes = np.float32(np.concatenate([corners, corners + RANDOM.uniform(-1, 4, corners.shape)], 2))
    scores = RANDOM.random((2, classes, count), np.float32).round(2)
    thresholds = np.float32([0.25]), None if least is None else np.float32([least])
    return Case("NonMaxSuppression", boxes, scores, Fixed([limit]), *thresholds)


def scatters(rows, count, width, reductions=("none", "add")):
    x, places, updates = normal(rows, width), RANDOM.integers(-rows, rows, (count, 1)), normal(count, width, seed=1)
    return [Case("ScatterND", x, places, updates, reduction=reduction) for reduction in reductions]


def scattered(case):
    """Update by update, since a sum must come out the same to the last bit."""
    (x, places, updates), result = case.inputs, case.inputs[0].copy()
    fold = {"add": np.add, "mul": np.multiply, "max": np.maximum}.get(case.attributes["reduction"], lambda _, new: new)
    for (place,), update in zip(places, updates, strict=True):
        result[place] = fold(result[place], update)
    return result.astype(x.dtype)


@on_backends("cpu", "gpu")
def test_the_greatest_come_in_order_whatever_order_they_were_in(options):
    x, counts = rows_to_rank(4501), (3, 150, 4501)
    results = run_onnxcl(*pack([Case("TopK", x, Fixed([k]), outputs=2) for k in counts], 21), **options)
    assert_close(results, [y for k in counts for y in ranked(x, k, True)], 0)


@pytest.mark.slow
@on_backends()
def test_every_type_is_ranked_over_its_whole_range(options):
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0])
    reals = RANDOM.permutation(np.concatenate([normal(294, dtype=np.float64) * 9, special]))
    values = [integers(300, dtype=dtype) for dtype in (np.int8, np.uint16, np.int32, np.int64, np.uint64)]
    values += [np.array([0, 2**64 - 1] * 150, np.uint64), reals, reals.astype(np.float16)]
    cases = [Case("TopK", x, Fixed([60]), largest=largest, outputs=2) for x in values for largest in (0, 1)]
    expected = [y for x in values for largest in (0, 1) for y in ranked(x, 60, largest)]
    assert_close(run_onnxcl(*pack(cases, 21), **options), expected, 0)


@pytest.mark.slow
@on_backends()
def test_the_length_and_the_count_may_vary(options):
    feeds = [(200, 5), (300, 7), (15, 15), (129, 128), (1025, 41), (9000, 2), (9000, 9000), (70000, 1500), (2, 2)]
    session = open_session(pack([Case("TopK", normal(1, 1), np.array([1]), outputs=2)], 21)[0], **options)
    for length, count in feeds:
        feed = {"x1": rows_to_rank(length), "x2": np.array([count])}
        assert_close(session.run(None, feed), ranked(feed["x1"], count, True), 0)


@on_backends("cpu", "gpu")
def test_updates_are_applied_in_their_order(options):
    cases = scatters(1003, 700, 37)
    assert_close(run_onnxcl(*pack(cases, 21), **options), list(map(scattered, cases)), 0)


@pytest.mark.slow
@on_backends()
def test_a_scatter_takes_any_width_and_type(options):
    cases = [*scatters(5, 900, 1, ("none", "add", "max")), *scatters(70000, 90, 1), *scatters(33, 50, 4, ("mul",))]
    for dtype in (np.float16, ml_dtypes.bfloat16, np.int8, np.int64, bool):
        x, updates = ((9 * normal(count, 21)).clip(-99, 99).astype(dtype) for count in (40, 30))
        cases.append(Case("ScatterND", x, RANDOM.integers(0, 40, (30, 1)), updates, reduction="none"))
    assert_close(run_onnxcl(*pack(cases, 21), **options), list(map(scattered, cases)), 0)


@on_backends("cpu")
def test_a_scatter_reports_an_index_that_is_out_of_range(options):
    model, feed = pack(scatters(1003, 700, 37), 21)
    feed["x2"][[5, 600], 0] = 1003, -(2**40)
    with pytest.raises(onnxcl.InputError, match=r"ScatterND.*out of range"):
        run_onnxcl(model, feed, **options)


@on_backends("cpu")
def test_running_sums_cross_blocks_and_chunks(options):
    x, tenths = RANDOM.integers(-9, 9, (2, 300, 277)).astype(np.float32), np.full(10**6, 0.1, np.float32)
    cases = [Case("CumSum", x, Fixed(1), exclusive=1), Case("CumSum", x, Fixed(2), reverse=1)]
    *results, long = run_onnxcl(*pack([*cases, Case("CumSum", tenths, Fixed(0))], 21), **options)
    assert_close(results, [x.cumsum(1) - x, x[..., ::-1].cumsum(2)[..., ::-1]], 0)
    np.testing.assert_allclose(long, tenths.cumsum(dtype=np.float64), rtol=1e-4)  # term by term it is 1% off


@on_backends("cpu", "gpu")
def test_many_boxes_survive_as_in_onnxruntime(options):
    model, feed = pack([suppression(3, 700, 2**63 - 1, 0.1)], 21)
    (expected,) = run_onnxruntime(model, feed)
    assert 6 * 256 < len(expected) < 6 * 500
    assert_close(run_onnxcl(model, feed, **options), [expected], 0)


@pytest.mark.slow
@on_backends()
def test_suppression_ends_at_its_limit_its_threshold_or_the_last_box(options):
    cases = [suppression(2, 600, 270, extent=99), suppression(9, 512, 512), suppression(40, 300, 9, 0.99)]
    model, feed = pack([*cases, suppression(1, 1, 5), suppression(2, 20, 5, 2)], 21)
    assert_close(run_onnxcl(model, feed, **options), run_onnxruntime(model, feed), 0)


def test_known_boxes_are_suppressed_while_lowering():
    case = suppression(3, 60, 20, 0.3, extent=5)
    case.inputs = tuple(x if isinstance(x, Fixed) else Fixed(x) for x in case.inputs)
    model, feed = pack([case], 21)
    with recording():
        (result,) = lower_whole(model, feed).outputs.values()
    assert_close([result.value], run_onnxruntime(model, feed), 0)
