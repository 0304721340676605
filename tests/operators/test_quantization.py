import numpy as np
import onnx
import pytest

from onnxcl.errors import ModelError
from tests.operators.narrow_types import assert_same_bits, code, every, model_of
from tests.operators.packing import Case, Fixed, assert_agree, assert_give, floats, integers, normal, run, run_reference
from tests.support import assert_close, run_onnxcl


def scales(*shape):
    """Powers of two, so that no quotient lands a rounding error away from a tie."""
    return np.asarray(2 ** normal(*shape).round() / 64, np.float32)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_tensors_axes_and_blocks_agree_with_onnxruntime(dtype):
    inputs = {"QuantizeLinear": normal(2, 7, 3), "DequantizeLinear": integers(2, 7, 3, dtype=dtype)}
    forms = [((), {}), ((7,), {}), ((3,), {"axis": -1}), ((2, 3, 3), {"block_size": 3})]
    assert_agree(
        [
            Case(name, x, scales(*shape), integers(*shape, dtype=dtype), **form)
            for name, x in inputs.items()
            for shape, form in forms
        ]
    )


def test_quantizing_rounds_to_even_before_the_zero_point_and_saturates():
    x, one = floats(0.5, 1.5, 2.5, -1.5, 1e20, -np.inf), Fixed(np.float32(1))
    assert_give(
        (Case("QuantizeLinear", x, one), np.uint8([0, 2, 2, 0, 255, 0])),
        (Case("QuantizeLinear", x, one, Fixed(np.int8(1))), np.int8([1, 3, 3, -1, 127, -128])),
        (Case("QuantizeLinear", x, one, output_dtype=onnx.TensorProto.INT16), np.int16([0, 2, 2, -2, 32767, -32768])),
        (Case("DequantizeLinear", np.int32([100000]), Fixed(np.float16(0.25))), np.float16([25000])),
    )


def test_dynamic_quantization_includes_zero_in_its_range():
    inputs = floats(-10, 0, 500), floats(255, 51), floats(0, 0)
    results = run(*(Case("DynamicQuantizeLinear", x, outputs=3) for x in inputs))
    assert [y.tolist() for y in results] == [[0, 5, 255], 2, 5, [255, 51], 1, 0, [0, 0], 1, 0]


def test_a_quantized_product_agrees_with_onnxruntime():
    a, b = integers(2, 3, 9, dtype=np.uint8), integers(9, 4, dtype=np.uint8)
    half, y_scale = Fixed(np.uint8(128)), Fixed(np.float32(0.125))
    assert_agree(
        [
            Case("QLinearMatMul", a, scales(), half, b, scales(), half, y_scale, half),
            Case("QLinearMatMul", a[0, 0], scales(), half, b, scales(4), integers(4, dtype=np.uint8), y_scale, half),
        ]
    )


@pytest.mark.parametrize(
    "name", ["int4", "uint2", "float8_e4m3fn", "float8_e5m2fnuz", "float6_e3m2fn", "float4_e2m1fn"]
)
def test_narrow_types_agree_with_the_reference(name):
    dtype, x = np.dtype(name), normal(2, 7, 3) ** 5
    codes = np.resize(every(dtype), x.shape)
    cases = [Case("QuantizeLinear", x, scales(), output_dtype=code(dtype), saturate=0)]
    for shape, form in [((7,), {}), ((2, 3, 3), {"block_size": 3})]:
        zero = np.resize(every(dtype), shape) if "int" in name else np.zeros(shape, dtype)
        cases.append(Case("QuantizeLinear", x, scales(*shape), zero, **form))
        cases.append(Case("DequantizeLinear", codes, scales(*shape), zero, **form))
    model, feed = model_of(cases)
    assert_close(run_onnxcl(model, feed), run_reference(model, feed), 0)


def test_scales_may_be_bare_exponents():
    scale, fp4 = floats([0.25, 64]).astype("float8_e8m0fnu"), floats([4, 1.5, -6, 0.5]).astype("float4_e2m1fn")
    blocks = {"block_size": 2, "axis": 1}
    assert_same_bits(
        [
            (Case("QuantizeLinear", floats([1, 0.4, -999, 30]), scale, output_dtype=code(fp4.dtype), **blocks), fp4),
            (
                Case("DequantizeLinear", fp4, scale, output_dtype=code("f2"), **blocks),
                np.float16([[1, 0.375, -384, 32]]),
            ),
        ]
    )
    with pytest.raises(ModelError, match="set output_dtype"):
        run_onnxcl(*model_of([Case("DequantizeLinear", fp4, scale, **blocks)]))


def test_the_quotient_has_the_precision_of_the_scale_unless_another_is_named():
    x, scale, zero = (
        np.float16([1025]),
        np.array(0.375, np.float16),
        np.array(0, np.int16),
    )  # 2733.3, where halves are even
    assert_same_bits(
        [
            (Case("QuantizeLinear", x, scale, zero), np.int16([2734])),
            (Case("QuantizeLinear", x, scale, zero, precision=onnx.TensorProto.FLOAT), np.int16([2733])),
        ]
    )


def test_a_float_zero_point_counts_as_in_the_formula():
    one, zero, y = np.array(1, np.float32), np.array(2, "float8_e4m3fn"), floats(2.5, -1).astype("float8_e4m3fn")
    x = floats(0.5, -3)
    assert_same_bits([(Case("QuantizeLinear", x, one, zero), y), (Case("DequantizeLinear", y, one, zero), x)])


def test_scales_that_do_not_fit_the_axis_are_an_error():
    with pytest.raises(ModelError, match=r"shape \(3,\), not \(2,\)"):
        run(Case("QuantizeLinear", normal(2, 3), scales(2)))
