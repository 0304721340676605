"""Comparing results bit for bit, in the types that onnxruntime's Python interface cannot pass."""

import ml_dtypes
import numpy as np
import onnx

from tests.operators.packing import Case, Fixed, pack
from tests.support import lower_whole, run_onnxcl


def code(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every(dtype):
    bits = (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits
    return np.arange(2**bits, dtype=np.uint8).view(dtype)


def model_of(cases):
    model, feed = pack(cases, 28)
    model.ir_version = onnx.IR_VERSION
    return model, feed


def assert_same_bits(pairs, device=None, **options):
    """Each case gives its expected bytes in a kernel, and again when it is folded as a constant."""
    cases = [case for case, _ in pairs]
    computed = run_onnxcl(*model_of(cases), device, **options)
    held = [
        Case(c.operator, *(x if isinstance(x, Fixed) else Fixed(x) for x in c.inputs), **c.attributes) for c in cases
    ]
    folded = [y.value for y in lower_whole(*model_of(held)).outputs.values()]
    for where, results in (("kernel", computed), ("folded", folded)):
        for (case, expected), y in zip(pairs, results, strict=True):
            assert y.dtype == expected.dtype
            raw = f"u{y.itemsize}"
            np.testing.assert_array_equal(y.view(raw), expected.view(raw), f"{where}: {case}", strict=True)
