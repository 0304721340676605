import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from tests.backends import on_backends
from tests.operators.microsoft.contrib_cases import (
    assert_agree,
    assert_agree_in_halves,
    assert_falls_back,
    assert_refused,
    contrib,
    evaluate,
    in_numpy,
    normal,
)
from tests.operators.node_cases import Fed, Known, pack
from tests.support import assert_close, open_session, run_onnxcl, run_onnxruntime


def codes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def product(rows, terms, columns, bits=4, block=32, zeros=None, *, bias=False, owners=None, given=None, **more):
    blocks = math.ceil(terms / block)
    points = {None: None, "packed": codes(columns, math.ceil(blocks * bits / 8)), "float": normal(columns, blocks) + 2}
    inputs = {
        "a": normal(*np.array(rows, int, ndmin=1), terms),
        "b": codes(columns, blocks, block * bits // 8),
        "scales": normal(columns, blocks, seed=1) / 2**bits,
        "zeros": points[zeros],
        "owners": owners,
        "bias": normal(columns) if bias else None,
    } | (given or {})
    sizes = {"K": terms, "N": columns, "bits": bits, "block_size": block}
    return contrib("MatMulNBits", *inputs.values(), **sizes | more)


def unpacked(packed, bits):
    return (packed[..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(len(packed), -1)


@in_numpy
def exactly(a, b, scales, zeros, owners, bias, *, K, N, bits, block_size, accuracy_level=0):
    """onnxruntime lacks some of the forms, and rounds in others."""
    owners = np.arange(K) // block_size if owners is None else owners
    if zeros is None:
        zeros = np.full(scales.shape, 2 ** (bits - 1))
    zeros = unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros
    weights = (unpacked(b, bits)[:, :K] - zeros[:, owners].astype(float)) * scales[:, owners]
    return [a @ weights.T + (0 if bias is None else bias)]


def running(options):
    return partial(run_onnxcl, **options)


def formats(rows, **more):
    """Sizes that fit nothing, in each width of code."""
    return [
        product(rows, 70, 13, 2, 16, "packed", **more),
        product(rows, 200, 37, 4, 64, "packed", bias=True, **more),
        product(rows, 50, 5, 4, 16, "float", **more),
        product(rows, 300, 19, 8, 128, **more),
        product(rows, 100, 1, 4, 256, **more),
        product(rows, 1100, 70, 8, 32, "packed", **more),
    ]


def test_the_formats_are_read_as_onnxruntime_reads_them():
    shuffled = np.random.default_rng(0).permutation(np.arange(96, dtype=np.int32) // 32)
    sizes = [(4, 16), (4, 32), (4, 256), (8, 32), (8, 128), (2, 32), (2, 64)]
    cases = [product((2, 3), 200, 7, *size, zeros) for size in sizes for zeros in (None, "packed")]
    cases += [product(3, 70, 7, zeros="float", bias=True), product((), 64, 8), product((2, 0), 64, 8)]
    cases += [product(3, 96, 7, zeros=zeros, owners=shuffled) for zeros in (None, "float")]
    assert_agree(evaluate, *cases)
    # With packed zero points, onnxruntime's result changes even for a g_idx that leaves every term in its block.
    assert_agree(evaluate, *cases, product(3, 96, 7, zeros="packed", owners=shuffled), peer=exactly)


@on_backends("cpu", "gpu")
def test_a_token_and_a_prompt_are_multiplied_by_packed_weights(options):
    assert_agree(running(options), formats(1)[1], formats((2, 9))[1], formats(3)[0], peer=exactly)


@pytest.mark.slow
@on_backends()
@pytest.mark.parametrize("rows", [1, 4, 200])
def test_the_kernels_take_every_format(options, rows):
    assert_agree(running(options), *formats(rows), peer=exactly)


@pytest.mark.slow
@on_backends()
def test_the_kernels_take_unusual_weights(options):
    b, scales = codes(9, 3, 16), normal(9, 3)
    cases = [
        product(5, 96, 9, zeros="packed", owners=np.arange(96, dtype=np.int32) % 3),
        product(1, 96, 9, given={"b": Fed(b), "scales": Fed(scales), "zeros": Fed(codes(9, 2))}),
        product(6, 90, 9, given={"scales": Fed(scales)}),
        product(1, 96, 9, given={"b": 0 * b, "scales": np.ones_like(scales)}),
        *(product(rows, 8, 1, block=16, zeros="packed") for rows in (1, 7)),
    ]
    assert_agree(running(options), *cases, peer=exactly)
    assert_agree_in_halves(running(options), *formats(1)[1:3], *formats(9)[1:3], peer=exactly)


@on_backends("cpu", slow=["gpu", "pocl cpu"])
def test_activations_are_rounded_only_where_the_model_allows_it(options):
    model, feed = pack([product(1, 200, 37, 4, 64, "packed", bias=True, accuracy_level=n) for n in range(5)], 21)
    ours, exact = run_onnxcl(model, feed, **options), exactly(model, feed)
    assert_close(ours[:4], exact[:4])
    theirs = run_onnxruntime(model, feed)[4]
    assert np.linalg.norm(ours[4] - exact[4]) <= 1.2 * np.linalg.norm(theirs - exact[4])


def in_whole_steps(rows, terms):
    """Activations that rounding to bytes leaves as they are, in whichever pieces it goes."""
    a = np.random.default_rng(0).choice(np.float32([-127, 127, 127, 126, 1, 0]), (rows, terms))
    a[:, ::16] = 127
    return a / 64


@pytest.mark.slow
@pytest.mark.parametrize("units", [None, frozenset({"plain bytes"})], ids=["own", "plain"])
@on_backends(slow=["cpu", "pocl cpu"])
def test_products_of_bytes_lose_nothing_more(options, units):
    cases = [case for rows in (1, 11) for case in formats(rows, accuracy_level=4)]
    cases.append(product(2, 64, 8, accuracy_level=4, given={"b": np.full((8, 2, 16), 255, np.uint8)}))
    for case in cases:
        case.inputs = (in_whole_steps(*case.inputs[0].shape), *case.inputs[1:])
    assert_agree(running(options | {"units": units}), *cases, peer=exactly)


@on_backends("cpu", slow=["pocl cpu"])
def test_rounding_to_bytes_survives_tiny_activations_and_keeps_nan(options):
    model, _ = pack([product(1, 200, 37, 4, 64, "packed", bias=True, accuracy_level=4)], 21)
    session, a = open_session(model, **options), in_whole_steps(1, 200)
    a[0, :32], a[0, 32:64], a[0, 64:96] = 0, a[0, 32:64] * 1e-38, a[0, 64:96] * 1e-42
    assert_close(session.run(None, {"x0_0": a}), exactly(model, {"x0_0": a}))
    for spoilt in (np.nan, np.inf):
        a[0, 100] = spoilt
        assert not np.isfinite(session.run(None, {"x0_0": a})).any()


@pytest.mark.slow
@on_backends()
def test_the_number_of_rows_may_change(options):
    model, feed = pack([product((1, 2), 100, 21, accuracy_level=level) for level in (1, 4)], 21)
    session = open_session(model, **options)
    for batch, rows in [(1, 2), (1, 7), (1, 3), (1, 150), (3, 5)]:
        feed = dict.fromkeys(feed, in_whole_steps(batch * rows, 100).reshape(batch, rows, 100))
        assert_close(session.run(None, feed), exactly(model, feed))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"K": 60}, "does not fit K=60"),
        ({"N": 7}, "B has shape"),
        ({"block_size": 24}, "power of two"),
        ({"given": {"scales": normal(8, 3)}}, "scales has shape"),
        ({"given": {"zeros": codes(8, 2)}}, "zero_points has shape"),
        ({"given": {"bias": normal(7)}}, "the bias"),
        ({"given": {"b": codes(8, 2, 16).astype(np.int32)}}, "uint8"),
        ({"owners": np.zeros(60, np.int32)}, "g_idx"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_product_is_refused(changes, message):
    assert_refused(product(2, 64, 8, **changes), message)


def test_weights_that_are_laid_out_for_one_gpu_fall_back():
    assert_falls_back(product(2, 64, 8, weight_prepacked=1), "laid out")


INDICES = np.array([[0, 36, -1], [-37, 17, 17]])


def lookup(data, scales, zeros=None, indices=INDICES, **attributes):
    return contrib("GatherBlockQuantized", Known(data), Fed(indices), scales, zeros, **{"block_size": 16} | attributes)


def nibbles(dtype, *shape):
    return (codes(*shape).astype(int) % 16 + ml_dtypes.iinfo(dtype).min).astype(dtype)


def lookups():
    int4, uint4 = ml_dtypes.int4, ml_dtypes.uint4
    return [
        lookup(codes(37, 24), normal(37, 3)),
        lookup(codes(37, 24), normal(37, 3), codes(37, 2), INDICES.astype(np.int32)),
        lookup(codes(37, 40), normal(37, 2), codes(37, 2), bits=8, block_size=32),
        lookup(codes(37, 12), normal(37, 3), codes(37, 1), np.array(5), bits=2),
        lookup(codes(37, 2, 16), normal(37, 2, 2), quantize_axis=2),
        lookup(nibbles(int4, 37, 40), normal(37, 3)),
        lookup(nibbles(int4, 37, 40), normal(3, 40), nibbles(int4, 3, 40), quantize_axis=0),
        lookup(nibbles(uint4, 37, 40), normal(37, 3), nibbles(uint4, 37, 3)),
        lookup(nibbles(uint4, 20, 37), normal(2, 37), gather_axis=1, quantize_axis=0),
        lookup(codes(37, 24), normal(37, 3), indices=np.array([37, 3, -38, 2**40])),
    ]


def test_lookups_agree():
    assert_agree(evaluate, *lookups())


@on_backends("cpu", "gpu")
def test_a_lookup_unpacks_only_its_rows(options):
    assert_agree(running(options), lookups()[1])


@pytest.mark.slow
@on_backends(slow=["cpu", "gpu", "pocl cpu", "pocl gpu"])
def test_the_kernels_look_up_every_format(options):
    assert_agree(running(options), *lookups())
    assert_agree(running(options), lookup(codes(37, 24), normal(37, 3).astype(np.float16)), tolerance=1e-3)


def test_a_bad_lookup_is_refused():
    assert_refused(lookup(codes(37, 24), normal(37, 2)), "scales has shape")
    assert_refused(lookup(codes(37, 24), normal(37, 3), bits=3), "bits must be")
    assert_refused(lookup(codes(37, 24), normal(37, 3), gather_axis=2), "axis")
    assert_refused(lookup(nibbles(ml_dtypes.int4, 37, 40), normal(37, 2)), "scale")
