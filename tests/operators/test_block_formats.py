import numpy as np
import pytest

from tests.operators.packing import Case, integers, pack, refusal, run, run_reference

# From the specification: the elements and the bytes in a block.
BLOCKS = {
    **{"q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34), "q8_1": (32, 36)},
    **{"q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210)},
    **{"q8_k": (256, 292), "iq4_nl": (32, 18), "iq4_xs": (256, 136), "tq1_0": (256, 54), "tq2_0": (256, 66)},
    **{"mxfp4": (32, 17), "nvfp4": (64, 36), "q1_0": (128, 18), "q2_0": (64, 18)},
}


@pytest.mark.parametrize(
    "name", [name if name == "q4_k" else pytest.param(name, marks=pytest.mark.slow) for name in BLOCKS]
)
def test_random_bytes_decode_as_in_the_reference(name):
    elements, size = BLOCKS[name]
    case = Case(
        "DequantizePacked", integers(300 * size, dtype=np.uint8), format=f"gguf:{name}", shape=[150, 2 * elements]
    )
    (ours,), (theirs,) = run(case, opset=29), run_reference(*pack([case], 29))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=np.finfo(np.float32).tiny, strict=True)


def test_formats_with_codebooks_fall_back():
    case = Case("DequantizePacked", np.zeros(50, np.uint8), format="gguf:iq1_s", shape=[256])
    assert "codebook" in refusal(case, 29)
