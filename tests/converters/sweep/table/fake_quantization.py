"""Fake quantisation"""

from tests.converters.sweep.rows import Data, Param, Row

INPUTS = tuple(Data(shape, without="special") for shape in ("a b c", "c"))
NAN = "NaN stays NaN, which TensorFlow may take to an end of the range."
BITS = (8, 4, 2, 16)


def ends(*alternatives):
    """One for each channel, where there is an axis."""
    return Param(*(lambda s, end=end: end if s.axis == -1 else [end, end * 2, end / 3] for end in alternatives))


SYMMETRIC = dict(
    input=Data("3 b 3", without="special"),
    axis=(-1, 0, 2),
    input_min=ends(-1.0, 0.0, -63.5),
    input_max=ends(1.0, 6.0, 63.5),
    note=NAN,
)

ROWS = [
    Row(
        "FakeQuantWithMinMaxArgs",
        inputs=INPUTS,
        min=(-6.0, 0.0, -128.0, 0.5),
        max=(6.0, 1.0, 127.0),
        num_bits=BITS,
        note=NAN,
    ),
    Row(
        "FakeQuantWithMinMaxVars",
        inputs=INPUTS,
        min=Param(-1.0, 0.0, -128.0),
        max=Param(1.0, 0.0, 127.0),
        num_bits=BITS,
        note=NAN,
    ),
    Row(
        "FakeQuantWithMinMaxVarsPerChannel",
        inputs=(Data("a b b 3", without="special"), Data("a 3", without="special"), Data("3", without="special")),
        min=Param([-1.0, 0.0, -128.0], [-3.0, 0.5, -0.1]),
        max=Param([1.0, 0.0, 127.0], [-1.0, 2.0, 0.7]),
        num_bits=BITS,
        note=NAN,
    ),
    Row("QuantizeAndDequantizeV2 QuantizeAndDequantizeV4", **SYMMETRIC, num_bits=BITS),
    Row("QuantizeAndDequantizeV3", **SYMMETRIC, num_bits=Param(*BITS)),
]
