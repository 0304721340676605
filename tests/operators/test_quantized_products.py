import numpy as np
import pytest

from onnxcl.errors import ModelError
from onnxcl.graph.primitives import Conv, MatMul
from tests.operators.narrow_types import assert_same_bits
from tests.operators.packing import Case, Fixed, assert_agree, assert_serve_other_sizes, floats, integers, normal, pack
from tests.support import assert_close, lower_whole, run_onnxcl, run_onnxruntime

GPU = {"device": "pocl", "backend": "gpu", "units": frozenset({"emulated"})}


def large(*shape):
    """Bytes so large that a float32 sum of their products loses bits after 300 terms."""
    return integers(*shape, dtype=np.uint8) | 0xF0


def trained(*shape):
    return (normal(*shape) * 25).clip(-127, 127).astype(np.int8)


def fixed(value, dtype):
    return Fixed(np.array(value, dtype))


def long_sums():
    zero = np.array(1, np.uint8)
    return [
        Case("MatMulInteger", large(2, 5, 1001), large(1001, 17), zero, zero),
        Case("MatMulInteger", large(2, 1, 5, 600), Fixed(large(3, 600, 8))),
        Case("MatMulInteger", large(700), Fixed(large(700, 9)), None, Fixed(integers(9, dtype=np.uint8) & 3)),
        Case("MatMulInteger", large(5, 250), Fixed(large(250, 8))),
        Case("ConvInteger", large(2, 150, 5, 4), Fixed(large(10, 75, 3, 3)), zero, group=2, pads=[1, 0, 1, 1]),
        Case("ConvInteger", large(1, 600, 9), large(6, 600, 1), strides=[2]),
        Case("ConvInteger", large(1, 2, 20, 20), large(4, 2, 19, 19)),  # too much even for one channel
        Case("ConvInteger", large(1, 8, 6, 6), Fixed(large(8, 1, 3, 3)), group=8),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"precision": "fp16"}, marks=pytest.mark.slow),
        *(
            pytest.param({**GPU, "precision": precision}, marks=pytest.mark.slow)
            for precision in ("fp32", "tf32", "fp16")
        ),
    ],
    ids=str,
)
def test_sums_beyond_what_float32_holds_are_exact(options):
    model, feed = pack(long_sums(), 21)
    assert_close(run_onnxcl(model, feed, **options), run_onnxruntime(model, feed))


def test_trained_weights_that_suit_no_dot_instruction_need_only_one_float32_product():
    cases = [
        Case("MatMulInteger", large(2, 2, 1536), Fixed(trained(2, 1536, 8))),
        Case("ConvInteger", large(1, 512, 4, 4), Fixed(trained(8, 256, 3, 3)), group=2),
    ]
    products = [x for x in lower_whole(*pack(cases, 21)).nodes if isinstance(x.op, MatMul | Conv)]
    assert [(x.dtype, x.size) for x in products] == [(np.float32, 4 * 8), (np.float32, 2 * 2 * 8)]


def test_a_cut_sum_serves_every_size():
    assert_serve_other_sizes(
        lambda n: [
            Case("MatMulInteger", large(n, 600), Fixed(large(600, 4))),
            Case("MatMulInteger", large(3, n), large(n, 4)),
            Case("ConvInteger", large(n, 64, n), large(2, 64, 5)),
        ]
    )


def test_quantized_convolutions_agree_with_onnxruntime():
    x = [integers(2, 6, 7, 5, dtype=np.uint8), fixed(0.03, "f4"), fixed(120, "u1")]
    y = [fixed(0.4, "f4"), fixed(131, "u1")]
    per_tensor = [Fixed(integers(8, 6, 3, 3, dtype=np.uint8)), fixed(0.02, "f4"), fixed(128, "u1")]
    per_feature = [integers(4, 3, 2, 3, dtype=np.uint8), floats(0.01, 0.02, 0.03, 0.3), np.uint8([127] * 4)]
    assert_agree(
        [
            Case("QLinearConv", *x, *per_tensor, *y, auto_pad="SAME_LOWER", strides=[2, 2]),
            Case("QLinearConv", *x, *per_feature, *y, np.int32([9000, -9000, 0, 1]), group=2, pads=[1, 0, 2, 1]),
        ]
    )


def test_8_bit_floats_multiply_and_saturate():
    def fp8(*values):
        return np.squeeze(floats(*values)).astype("float8_e4m3fn")

    one, a, b = np.array(1, np.float32), fp8([0.5, 1.5], [400, 400]), fp8([2, 0.25], [4, -1])
    case = Case("QLinearMatMul", a, one, fp8(0), b, one, fp8(0), np.array(2, np.float32), fp8(0))
    assert_same_bits([(case, fp8([3.5, -0.6875], [448, -144]))])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("MatMulInteger", np.int32([[1]]), np.int8([[1]])), "8-bit integers, not int32"),
        (Case("MatMulInteger", large(1, 1), large(1, 1), np.int8([0])), "zero point of type int8"),
        (Case("MatMulInteger", large(2, 599), large(600, 2)), "cannot be multiplied"),
        (Case("ConvInteger", large(1, 599, 2), large(2, 600, 1)), "599 channels"),
        (Case("ConvInteger", large(1, 1, 2), large(2, 1, 1), None, large(3)), "w_zero_point has shape"),
    ],
)
def test_operands_that_do_not_fit_are_an_error(case, message):
    with pytest.raises(ModelError, match=message):
        lower_whole(*pack([case], 21))
