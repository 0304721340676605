import numpy as np
import pytest
from onnx import TensorProto

import onnxcl
from tests.operators.packing import Case, Fixed, assert_agree, pack, run, run_reference


@pytest.mark.parametrize(
    "grouping",
    [
        {"bits": 3},
        pytest.param({"bits": 8}, marks=pytest.mark.slow),
        pytest.param({"radix": 3, "group_size": 5}, marks=pytest.mark.slow),
        pytest.param({"radix": 11, "group_size": 18}, marks=pytest.mark.slow),
    ],
)
def test_codes_are_packed_and_unpacked_as_by_the_reference(grouping):
    radix = grouping.get("radix") or 2 ** grouping["bits"]
    codes = np.random.default_rng(0).integers(0, radix, (2, 23, 3), np.uint8)
    cases = [Case("Pack", codes, axis=1, output_type=t, **grouping) for t in (TensorProto.UINT8, TensorProto.UINT32)]
    cases += [Case("Unpack", words, Fixed(23), axis=-2, **grouping) for words in run_reference(*pack(cases, 29))]
    assert_agree(cases, 29, run_reference)


def test_a_count_that_the_words_cannot_hold_is_refused():
    with pytest.raises(onnxcl.InputError, match="9 codes"):
        run(Case("Unpack", np.zeros(3, np.uint8), Fixed(9), bits=3), opset=29)
