import numpy as np
import onnx
import pytest

from onnxcl.errors import ModelError
from tests.operators.packing import Case, Fixed, assert_agree, assert_give, floats, integers, normal, refusal, run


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


def test_types_without_kernels_fall_back():
    assert "int4" in refusal(Case("QuantizeLinear", normal(2), scales(), output_dtype=onnx.TensorProto.INT4))


def test_scales_that_do_not_fit_the_axis_are_an_error():
    with pytest.raises(ModelError, match=r"shape \(3,\), not \(2,\)"):
        run(Case("QuantizeLinear", normal(2, 3), scales(2)))
