from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxcl.errors import ModelError
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.opencl.driver import cl
from tests.operators.narrow_types import assert_same_bits, code, every, model_of
from tests.operators.packing import Case, Fixed, floats
from tests.support import lower_whole, run_onnxcl

FLOAT8 = [np.dtype(f"float8_{name}") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")]
FLOATS = [*FLOAT8, *map(np.dtype, ("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"))]
INTEGERS = [np.dtype(name) for name in ("int4", "uint4", "int2", "uint2")]
POWERS = np.dtype("float8_e8m0fnu")
NAN, INF = np.nan, np.inf


def boundaries(dtype, wide=np.float32):
    """Every value, every tie and the first tie out of range, each with its neighbours in `wide`, and the extremes."""
    values = np.unique(np.abs(every(dtype).astype(np.float64)))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [1e-40, 1e-30, 3e38, INF]]).astype(wide)
    points = np.concatenate([points, np.nextafter(points, wide(0)), np.nextafter(points, wide(INF)), [wide(NAN)]])
    return np.concatenate([points, -points])


def whole_vectors(x):
    return np.resize(x, -(-x.size // 16) * 16)


def conversions():
    """Casts from every code and across every boundary, with what ml_dtypes makes of them."""
    pairs = []
    for dtype in (*FLOATS, POWERS, *INTEGERS):
        x = whole_vectors(every(dtype))
        pairs.append((Case("Cast", x, to=code(np.float32)), x.astype(np.float32)))
    for dtype in FLOATS:
        x = whole_vectors(boundaries(dtype))
        pairs.append((Case("Cast", x, to=code(dtype), saturate=0), x.astype(dtype)))
    x = whole_vectors(np.arange(-300, 300, dtype=np.int32))
    return pairs + [(Case("Cast", x, to=code(dtype)), x.astype(dtype)) for dtype in INTEGERS]


@pytest.fixture(autouse=True)
def _overflow_is_intended():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("device", [None, "pocl"])
def test_every_code_and_every_boundary_converts_as_in_ml_dtypes(device):
    assert_same_bits(conversions(), device)


@pytest.mark.slow
@pytest.mark.parametrize("device", [None, "pocl"])
@pytest.mark.parametrize("lanes", [1, 4, 8, 16])
def test_conversions_hold_at_every_width_with_denormals_flushed(device, lanes, monkeypatch, tmp_path):
    target, build = Context.target, cl.Program.build
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))  # the cache does not know of the extra flag
    monkeypatch.setattr(Context, "target", lambda link, options: replace(target(link, options), lanes=lanes))
    monkeypatch.setattr(cl.Program, "build", lambda program, flags: build(program, [*flags, "-cl-denorms-are-zero"]))
    assert_same_bits(conversions(), device)


def test_the_8_bit_floats_saturate_unless_told_not_to():
    x = floats(INF, -INF, 1e6, -1e6, -0.0, NAN)
    greatest = dict(zip(FLOAT8, (448, 240, 57344, 57344), strict=True))
    pairs = [
        (Case("Cast", x, to=code(t)), floats(top, -top, top, -top, -0.0, NAN).astype(t)) for t, top in greatest.items()
    ]
    like = np.zeros(1, "float8_e5m2")
    pairs.append((Case("CastLike", x, like, saturate=0), floats(INF, -INF, INF, -INF, -0.0, NAN).astype(like.dtype)))
    assert_same_bits(pairs)


def test_doubles_are_rounded_only_once():
    pairs = []
    for dtype in (FLOAT8[0], FLOATS[-1]):
        x = boundaries(dtype, np.float64)
        x = x[np.abs(x) <= float(ml_dtypes.finfo(dtype).max)]
        # Evens first, so that a tie finds its even neighbour. Not every ml_dtypes rounds a double only once.
        codes = np.concatenate([every(dtype)[::2], every(dtype)[1::2]])
        codes = codes[codes.astype(np.float64) >= 0]
        nearest = codes[np.abs(np.abs(x)[:, None] - codes.astype(np.float64)).argmin(1)].astype(np.float64)
        pairs.append((Case("Cast", x, to=code(dtype)), np.copysign(nearest, x).astype(dtype)))
    x = np.float64([1 + 2**-11 + 2**-40, 1 + 2**-11, 1e300, -1e-300])
    assert_same_bits([*pairs, (Case("Cast", x, to=code(np.float16)), np.float16([1 + 2**-10, 1, INF, -0.0]))])


@pytest.mark.parametrize("device", [None, "pocl"])
def test_powers_of_two_round_in_each_mode(device):
    x = boundaries(POWERS)
    x = x[(x >= 2.0**-127) & (x <= 2.0**127)]
    fraction, exponent = np.frexp(np.float64(x))  # onnx 1.23's own helper is wrong for subnormal numbers
    pairs = [
        (Case("Cast", x, to=code(POWERS), round_mode=mode), np.uint8(exponent + 126 + rises).view(POWERS))
        for mode, rises in {"up": fraction > 0.5, "down": 0, "nearest": fraction >= 0.75}.items()
    ]
    # From the specification's table, which ONNX's reference departs from for infinity and below the least power.
    x = floats(0, NAN, INF, 2e38, 1e-40)
    pairs.append((Case("Cast", x, to=code(POWERS)), np.uint8([0, 255, 254, 254, 0]).view(POWERS)))
    pairs.append((Case("Cast", x, to=code(POWERS), saturate=0, round_mode="nearest"), np.full(5, NAN, POWERS)))
    assert_same_bits(pairs, device)


def test_floats_are_cut_towards_zero_into_short_integers_and_wrap_out_of_range():
    x = floats(-9, -8.5, -1.9, 3.9, 7.9, 8)
    expected = {"int4": [7, -8, -1, 3, 7, -8], "uint2": [3, 0, 3, 3, 3, 0]}
    assert_same_bits([(Case("Cast", x, to=code(name)), np.array(y, name)) for name, y in expected.items()])


def test_a_bitcast_keeps_every_bit():
    families = [(np.uint8, dtype) for dtype in (*FLOAT8, POWERS)] + [("int4", FLOATS[-1]), ("uint2", "int2")]
    pairs = [(Case("BitCast", floats(1, -INF), to=code(np.uint32)), np.uint32([0x3F800000, 0xFF800000]))]
    for a, b in families:
        x = every(np.dtype(b))
        pairs += [(Case("BitCast", x, to=code(a)), x.view(a)), (Case("BitCast", x.view(a), to=code(b)), x)]
    assert_same_bits(pairs)


@pytest.mark.parametrize("dtype", [FLOAT8[2], POWERS, INTEGERS[0]], ids=str)
def test_narrow_values_move_unchanged(dtype):
    x = every(dtype).reshape(4, -1)
    fill = x[1, -3:-2]  # for float8e5m2, a NaN that is not the usual one
    assert_same_bits(
        [
            (Case("Transpose", x), x.T),
            (Case("Identity", fill), fill),
            (
                Case("Pad", x, Fixed(np.int64([1, 0, 0, 2])), x[0, 0]),
                np.pad(x.view("u1"), [(1, 0), (0, 2)]).view(dtype),
            ),
            (Case("ConstantOfShape", Fixed(np.int64([5])), value=onnx.numpy_helper.from_array(fill)), fill.repeat(5)),
            (Case("Constant", value=onnx.numpy_helper.from_array(x)), x),
        ]
    )


def test_nan_and_infinity_are_found_among_the_8_bit_floats():
    checks = {"IsNaN": np.isnan, "IsInf": np.isinf}
    assert_same_bits([(Case(op, every(t)), rule(every(t).astype("f4"))) for t in FLOAT8 for op, rule in checks.items()])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("BitCast", np.uint8([1]), to=code("int4")), "uint8 has 8 bits, but int4 has 4"),
        (Case("Cast", floats(1), to=code(POWERS), round_mode="even"), "round_mode must be"),
    ],
)
def test_a_cast_that_makes_no_sense_is_an_error(case, message):
    with pytest.raises(ModelError, match=message):
        lower_whole(*model_of([case]))


def test_a_program_holds_only_the_conversions_that_it_uses(monkeypatch, tmp_path):
    sources, program = [], cl.Program
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cl, "Program", lambda context, *rest: sources.append(rest[0]) or program(context, *rest))
    run_onnxcl(*model_of([Case("Cast", floats(1), to=code("float4_e2m1fn"))]))
    assert "float4_e2m1fn" in sources[-1]
    assert "float8_e" not in sources[-1]
