from math import inf, nan

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from onnxcl.errors import ModelError
from onnxcl.graph.dims import evaluate, recording, size_symbol
from onnxcl.graph.primitives import Map, Spec
from onnxcl.importer.lower import lower
from onnxcl.importer.model import Model
from tests.operators.packing import (
    Case,
    Fixed,
    assert_agree,
    assert_give,
    floats,
    integers,
    normal,
    pack,
    refusal,
    run,
    run_reference,
)
from tests.support import lower_whole, make_model

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
COMPARISONS = ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log Log1p Neg Reciprocal Round Sign Sin
Sinh Sqrt Tan Tanh IsNaN IsInf"""


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float32, 1e-5), (np.float64, 1e-12)])
def test_unary_functions_agree_with_the_reference(dtype, tolerance):
    x = np.array([*normal(13), 0, 0.5, 1.5, 2.5, -2.5, inf, -inf, nan], dtype)
    assert_agree([Case(name, x) for name in UNARY.split()], 29, run_reference, tolerance)


def test_binary_functions_broadcast_both_ways():
    a, b, c = normal(3, 1, 5), normal(4, 1), normal()
    cases = [Case(name, a, b) for name in ["Add", "Sub", "Mul", "Div", "Pow", *COMPARISONS]]
    cases += [Case(name, *inputs) for name in ["Sum", "Mean", "Min", "Max"] for inputs in [(a,), (c, b, a)]]
    assert_agree([*cases, Case("Where", b > 0, a, c), Case("Erf", a), Case("Add", normal(0, 3), normal(3))])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_around_and_compare_exactly(dtype):
    a, b = integers(19, dtype=dtype), integers(19, dtype=dtype, seed=1) | 1
    names = ["Add", "Sub", "Mul", "Min", "Max", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor", *COMPARISONS]
    cases = [Case(name, a, b) for name in names] + [Case(name, a) for name in ["Abs", "Sign", "BitwiseNot"]]
    assert_agree([*cases, Case("Mod", a, b, fmod=1)], oracle=run_reference)


def test_logic_follows_its_truth_tables():
    a, b = np.array([False, False, True, True]), np.array([False, True, False, True])
    assert_give(
        (Case("And", a, b), [0, 0, 0, 1]),
        (Case("Or", a, b), [0, 1, 1, 1]),
        (Case("Xor", a, b), [0, 1, 1, 0]),
        (Case("Equal", a, b), [1, 0, 0, 1]),
        (Case("Not", a), [1, 1, 0, 0]),
    )


def test_integer_division_rounds_towards_zero():
    a, b = np.int32([8, -8, 7, -7]), np.int32([-3, 3, -2, 2])
    assert_give(
        (Case("Div", a, b), [-2, -2, -3, -3]),
        (Case("Mod", a, b), [-1, 1, -1, 1]),
        (Case("Mod", a, b, fmod=1), [2, -2, 1, -1]),
    )


def test_dividing_by_zero_or_the_least_integer_by_minus_one_is_survived():
    pairs = [(np.array([5, np.iinfo(t).min, 7], t), np.array([0, -1, 2], t)) for t in (np.int32, np.int64)]
    results = run(*(Case(name, a, b) for a, b in pairs for name in ("Div", "Mod")))
    assert [y[2] for y in results] == [3, 1, 3, 1]


def test_a_float_remainder_takes_the_sign_of_the_divisor():
    a, b = floats(5.5, -5.5, 5.5, 3, -3, inf, 1, 4), floats(2, 2, -2, inf, inf, 2, 0, -2)
    (y,) = run(Case("Mod", a, b), opset=28)
    np.testing.assert_array_equal(y, [1.5, 0.5, -0.5, 3, inf, nan, nan, 0])
    assert np.signbit(y[-1])


def test_shifts_past_the_width_leave_only_the_sign():
    x, count = np.int8([-8, 8, -8, 8, 96]), np.int8([1, 8, 8, -1, 1])
    assert_give(
        (Case("BitShift", x, count, direction="RIGHT"), [-4, 0, -1, 0, 48]),
        (Case("BitShift", x, count, direction="LEFT"), [-16, 0, 0, 0, -64]),
        (Case("BitShift", np.uint64([1, 1]), np.uint64([63, 64]), direction="LEFT"), [2**63, 0]),
        opset=28,
    )


def test_nan_passes_through_extremes_and_fails_comparisons():
    a, b, x = floats(nan, 1, 2), floats(1, nan, 3), floats(-inf, inf, nan, 0)
    assert_give(
        (Case("Max", a, b), [nan, nan, 3]),
        (Case("Min", a, b), [nan, nan, 2]),
        (Case("GreaterOrEqual", b, a), np.bool_([0, 0, 1])),
        (Case("IsInf", x, detect_negative=0), np.bool_([0, 1, 0, 0])),
        (Case("IsInf", x, detect_positive=0), np.bool_([1, 0, 0, 0])),
        (Case("IsInf", x, detect_negative=0, detect_positive=0), np.bool_([0, 0, 0, 0])),
    )


def test_a_mean_of_halves_does_not_overflow_on_the_way():
    x = np.float16([60000])
    assert_give((Case("Mean", x, x, x), [60000]))


def test_clip_takes_its_bounds_from_inputs_since_opset_11():
    x, low, high = floats(-3, 0.5, 3, nan), np.array(-1, np.float32), np.array(1, np.float32)
    largest = np.finfo(np.float32).max
    assert_give(
        (Case("Clip", x, low, high), [-1, 0.5, 1, nan]),
        (Case("Clip", x, None, high), [-3, 0.5, 1, nan]),
        (Case("Clip", x, high, low), [-1, -1, -1, nan]),
        (Case("Clip", np.int64([-(2**62), 2**62 + 1]), Fixed(np.int64(0))), [0, 2**62 + 1]),
        # The specification's defaults are the finite extremes. onnxruntime follows it; onnx.reference does not.
        (Case("Clip", floats(-inf, inf)), [-largest, largest]),
    )
    assert_give((Case("Clip", x, min=0.0), [0, 0.5, 3, nan]), (Case("Clip", np.float16([7]), max=6.0), [6]), opset=10)


def test_constant_exponents_agree_with_pow():
    x = floats(-2.5, -1, -0.0, 0, 0.3, 1.7, inf, -inf, nan)
    exponents = [0, 1, 2, 3, 5, 8, 9, -1, -2, -3, 0.5, -0.5, 1.5]
    with np.errstate(all="ignore"):
        assert_give(*((Case("Pow", x, Fixed(floats([y]))), np.power(x, floats([y] * 9))) for y in exponents))


def test_a_cube_is_two_multiplications():
    graph = lower_whole(*pack([Case("Pow", normal(5), Fixed(np.float32(3)))], 18))
    assert [node.op for node in graph.nodes[1:]] == [Map("mul"), Map("mul")]


def test_integer_powers_are_exact():
    bases, exponents = np.int64([3, -3, 2, 0, -1, -1, 1, 2, 0]), np.int64([39, 3, 62, 0, 1001, -3, -2, -1, 64])
    expected = [3**39, -27, 2**62, 1, -1, -1, 1, 0, 0]
    assert_give(
        (Case("Pow", bases, exponents), expected),
        (Case("Pow", bases, exponents.astype(np.float32)), expected),
        (Case("Pow", np.int32([3, -2]), np.uint8([19, 31])), [3**19, -(2**31)]),
        (Case("Pow", np.int64([3, -3]), Fixed(np.int64(39))), [3**39, -(3**39)]),
        (Case("Pow", np.int32([9, 10, 1024]), floats(0.5, 0.5, 1.5)), [3, 3, 32768]),
        (Case("Pow", floats(-1, -1, -2), np.int64([2**40 + 1, 2**40, -3])), [-1, 1, -0.125]),
    )


@pytest.mark.parametrize("source", [np.bool_, np.int8, np.uint32, np.int64, np.float16, np.float32, np.float64])
def test_casts_between_all_types_agree_with_numpy(source):
    x = np.array([0, 1, 2.75, 100, 0.25]).astype(source)
    targets = map(np.dtype, [*INTEGERS, np.bool_, np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
    assert_give(*((Case("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(t)), x.astype(t)) for t in targets))


def test_casts_truncate_wrap_and_overflow():
    assert_give(
        (Case("CastLike", floats(-2.9, 2.9), np.int32([0])), np.int32([-2, 2])),
        (Case("CastLike", np.int16([200, 256]), np.int8([0])), np.int8([-56, 0])),
        (Case("CastLike", floats(1e6, -1e6), np.float16([0])), np.float16([inf, -inf])),
        (Case("CastLike", floats(nan, -0.0, 0.1), np.bool_([0])), np.bool_([1, 0, 1])),
    )


def test_a_cast_to_a_type_without_kernels_falls_back():
    assert "string" in refusal(Case("Cast", normal(2), to=onnx.TensorProto.STRING))
    assert "complex" in refusal(Case("Cast", normal(2), to=onnx.TensorProto.COMPLEX64))


def test_arithmetic_on_sizes_folds_and_serves_every_size():
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("ReduceProd", ["shape"], ["count"]),
        make_node("Mod", ["count", "four"], ["rest"]),
        make_node("Div", ["count", "four"], ["quarter"]),
        make_node("Less", ["count", "four"], ["small"]),
        make_node("Where", ["small", "four", "quarter"], ["chosen"]),
        make_node("Max", ["chosen", "rest"], ["larger"]),
        make_node("Add", ["larger", "rest"], ["y"]),
    ]
    model = make_model(nodes, {"x": normal(6, 3)}, constants={"four": np.int64([4])})
    with recording() as guards:
        graph = lower(Model(model), {"x": Spec((size_symbol("n", 6), 3), np.dtype("float32"))}, None).graph
    (size,) = graph.outputs["y"].dims()
    for n, expected in {6: 6, 7: 6, 8: 6, 9: 9}.items():
        assert all(guard.holds({"n": n}) for guard in guards)
        assert evaluate(size, {"n": n}) == expected


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("Add", normal(2), normal(3)), "do not broadcast"),
        (Case("Add", normal(2), np.int32([1, 2])), "one type"),
        (Case("Sum", normal(2), np.float16([1, 2])), "one type"),
        (Case("Clip", normal(2), normal(2)), "must be a scalar"),
        (Case("Cast", normal(2), to=999), "element type"),
        (Case("Mod", normal(2), normal(2), fmod=2), "fmod"),
        (Case("BitShift", np.uint8([1]), np.uint8([1]), direction="UP"), "direction"),
    ],
)
def test_an_invalid_node_is_an_error(case, reason):
    with pytest.raises(ModelError, match=reason):
        run(case)
