"""Products of bytes are exact, on whichever dot instruction. NumPy's are the answer, since onnxruntime's saturate."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from onnxcl.engine import archive, dot_probe, planner
from onnxcl.plan.features import DotInstruction
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.targets.dots import PLAIN_BYTES, PLAIN_PAIRS
from tests.backends import BACKENDS, on_backends
from tests.operators.packing import Case, Fixed, integers, normal, pack, run_reference
from tests.support import assert_close, make_model, open_session, run_onnxcl, run_onnxruntime

U8, S8 = np.uint8, np.int8
_SIGNED = "signed_dot({left}, {right}, {sums})"
# In plain C, what Arm's and AMD's instructions do.
SIGNED = DotInstruction(
    name="signed bytes",
    left="int8",
    lanes=1,
    declarations=PLAIN_BYTES.declarations.replace("as_uchar4", "as_char4").replace("plain_dot", "signed_dot"),
    call=_SIGNED,
    for_codes=(_SIGNED, "{sums}"),
)


@pytest.fixture
def use(monkeypatch):
    def choose(dot):
        monkeypatch.setattr(dot_probe, "with_dot", lambda context, target, graph: replace(target, dot=dot))

    return choose


def extreme(dtype, *shape):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.random.default_rng(shape).choice(np.array([low, low + 1, high, high], dtype), shape)


def known(dtype, *values):
    return Fixed(np.array(values, dtype).squeeze())


def products():
    return [
        Case("MatMulInteger", extreme(U8, 7, 301), Fixed(extreme(S8, 301, 19)), np.array(255, U8)),
        Case("MatMulInteger", extreme(S8, 2, 3, 30), Fixed(extreme(U8, 30, 5)), known(S8, -128), Fixed(extreme(U8, 5))),
        Case("MatMulInteger", extreme(U8, 1, 64), Fixed(extreme(U8, 64, 33)), None, known(U8, 255)),
        Case("MatMulInteger", extreme(S8, 3), Fixed(extreme(S8, 3))),
        Case("MatMulInteger", np.full((2, 40000), 255, U8), Fixed(np.full((40000, 2), -128, S8))),
    ]


def convolutions():
    def conv(x, w, *zeros, **attributes):
        return Case("ConvInteger", extreme(*x), Fixed(extreme(*w)), *zeros, **attributes)

    return [
        conv((U8, 2, 5, 7, 6), (U8, 9, 5, 3, 3), np.array(250, U8), known(U8, 3), pads=[1, 2, 0, 1], strides=[2, 1]),
        conv((U8, 1, 36, 5, 6), (S8, 17, 36, 3, 3), pads=[1, 1, 1, 1]),
        conv((S8, 1, 8, 6, 6), (S8, 4, 8, 2, 3), known(S8, -128), pads=[1, 1, 1, 1], dilations=[2, 2]),
        conv((S8, 1, 3, 9, 9), (U8, 6, 3, 3, 3), None, known(U8, 255), auto_pad="SAME_UPPER", strides=[2, 2]),
        conv((U8, 2, 4, 11), (S8, 3, 4, 3), known(U8, 0), known(S8, 127), pads=[2, 1], strides=[3]),
        conv((U8, 1, 2, 4, 3, 5), (S8, 5, 2, 2, 2, 3), known(U8, 128), pads=[1, 0, 1, 0, 1, 1]),
        conv((U8, 1, 20, 5, 5), (S8, 8, 20, 1, 1), known(U8, 7), strides=[2, 2]),
    ]


def assert_exact(cases, **options):
    model, feed = pack(cases, 21)
    session = open_session(model, **options)
    assert_close(session.run(None, feed), run_reference(model, feed))
    plan = session._latest[0].variant.executable.plan
    assert sum("dot_add" in plan.kernels[launch.kernel] for launch in plan.launches) >= 1
    assert all(x.dtype.kind != "f" for x in plan.weights)


@on_backends("cpu", "gpu", slow=())
def test_a_product_and_a_convolution_are_exact(options):
    assert_exact([products()[1], convolutions()[0]], **options)


@pytest.mark.slow
@on_backends()
def test_every_form_is_exact(options):
    assert_exact(products() + convolutions(), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dot", "backend"),
    [(PLAIN_BYTES, "cpu"), (PLAIN_PAIRS, "cpu"), (SIGNED, "cpu"), (SIGNED, "gpu")],
    ids=lambda x: getattr(x, "name", x),
)
def test_every_form_is_exact_on_other_instructions(use, dot, backend):
    use(dot)
    assert_exact(products() + convolutions(), **BACKENDS[backend])


@pytest.mark.slow
@on_backends(slow=["cpu", "gpu"])
def test_one_plan_serves_other_sizes(options):
    def case(n):
        return Case("ConvInteger", extreme(U8, n, 5, n + 3, 6), Fixed(extreme(U8, 9, 5, 3, 3)), pads=[1] * 4)

    session = open_session(pack([case(2)], 21)[0], **options)
    for model, feed in (pack([case(n)], 21) for n in (2, 3, 5)):
        assert_close(session.run(None, feed), run_reference(model, feed))


def test_what_only_looks_like_a_product_of_bytes_is_still_right():
    """One zero point is beyond the codes' type, and padding stands for it. Some weights are far from zero."""
    feed = {"x": extreme(S8, 3, 14)}
    constants = {"zero": np.int32(200), "pads": np.array([0, 1, 0, 1]), "w": extreme(S8, 16, 4).astype(np.int32)}
    constants["far"] = constants["w"][:14] + np.int32(128) + np.iinfo(np.int32).min
    nodes = [
        make_node("Cast", ["x"], ["wide"], to=6),
        make_node("Sub", ["wide", "zero"], ["centred"]),
        make_node("Pad", ["centred", "pads"], ["padded"]),
        make_node("MatMul", ["padded", "w"], ["y"]),
        make_node("MatMul", ["wide", "far"], ["z"]),
    ]
    model = make_model(nodes, feed, ["y", "z"], constants)
    assert_close(run_onnxcl(model, feed, units=frozenset({"plain bytes"})), run_reference(model, feed))


@pytest.mark.slow
@on_backends()
def test_qlinear_operators_agree(options):
    def side(dtype, scale, zero):
        return Fixed(np.float32(scale)), known(dtype, *np.atleast_1d(zero))

    x, w, result = side(U8, 0.03, 120), side(S8, [0.01, 0.02, 0.005], [0, 0, 0]), side(U8, 0.9, 131)
    bias, signed = Fixed(np.int32([9000, -9000, 1])), side(S8, 0.5, -3)
    cases = [
        Case("QLinearMatMul", integers(5, 70, dtype=U8), *x, Fixed(integers(70, 3, dtype=S8)), *w, *result),
        Case("QLinearMatMul", integers(2, 9, dtype=S8), *signed, Fixed(integers(9, 3, dtype=S8)), *w, *signed),
        Case(
            "QLinearConv", integers(2, 6, 7, 5, dtype=U8), *x, Fixed(integers(3, 6, 3, 3, dtype=S8)), *w, *result, bias
        ),
    ]
    model, feed = pack(cases, 21)
    assert_close(run_onnxcl(model, feed, **options), run_reference(model, feed))


def between_pairs(op, x, w, axis, dtype, zeros, **attributes):
    """A float operator whose sides are dequantised, with a scale for each feature."""
    feed, features = {"x": normal(*x)}, w[axis]
    constants = {"scale": np.float32(1 / 32), "zero": np.array(5, dtype), "codes": integers(*w, dtype=zeros.dtype)}
    constants |= {"scales": normal(features) / 100, "zeros": np.resize(zeros, features)}
    nodes = [
        make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "scale", "zero"], ["a"]),
        make_node("DequantizeLinear", ["codes", "scales", "zeros"], ["w"], axis=axis),
        make_node(op, ["a", "w"], ["y"], **attributes),
    ]
    return make_model(nodes, feed, constants=constants, opset=21), feed


PAIRS = {
    "Conv": ("Conv", (2, 5, 7, 6), (9, 5, 3, 3), 0, U8, S8([0]), {"pads": [1, 2, 0, 1]}),
    "uneven Conv": ("Conv", (1, 8, 9), (12, 8, 3), 0, S8, U8([0, 255, 100]), {"pads": [1, 1], "strides": [2]}),
    "grouped Conv": ("Conv", (1, 8, 5, 5), (8, 4, 3, 3), 0, U8, S8([0]), {"group": 2}),
    "ConvTranspose": ("ConvTranspose", (1, 8, 4, 4), (8, 6, 3, 3), 1, U8, S8([0]), {"strides": [2, 2]}),
    "MatMul": ("MatMul", (2, 3, 50), (50, 7), 1, S8, S8([0, -128, 127]), {}),
    "scaled terms": ("MatMul", (3, 50), (50, 7), 0, U8, S8([0]), {}),
    "Gemm": ("Gemm", (50, 3), (7, 50), 0, U8, U8([128]), {"transA": 1, "transB": 1, "alpha": 0.5}),
}


@on_backends("cpu", slow=["gpu", "pocl cpu"])
@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x == "Conv" else pytest.mark.slow) for x in PAIRS])
def test_pairs_around_a_float_product_agree(options, name):
    model, feed = between_pairs(*PAIRS[name][:-1], **PAIRS[name][-1])
    session = open_session(model, **options)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    if name not in ("grouped Conv", "ConvTranspose", "scaled terms"):
        assert any("dot_add" in text for text in session._latest[0].variant.executable.plan.kernels.values())


def test_whole_quotients_after_a_product_of_pairs_stay_whole():
    """In float32, 41 × (1 / 41) is below 1, and 91 × (1 / 14) is above the tie at 6.5."""
    feed = {"x": np.arange(256, dtype=U8).reshape(16, 16)}
    constants = {"codes": np.eye(16, dtype=S8), "one": np.float32(1), "odd": np.float32(41), "even": np.float32(14)}
    nodes = [
        make_node("DequantizeLinear", ["x", "one"], ["a"]),
        make_node("DequantizeLinear", ["codes", "one"], ["w"]),
        make_node("MatMul", ["a", "w"], ["product"]),
        make_node("Div", ["product", "odd"], ["quotient"]),
        make_node("Floor", ["quotient"], ["y"]),
        make_node("Round", ["product"], ["whole"]),
        make_node("Div", ["whole", "even"], ["ties"]),
        make_node("Round", ["ties"], ["z"]),
    ]
    model, x = make_model(nodes, feed, ["y", "z"], constants, 21), feed["x"].astype(np.float32)
    assert_close(
        run_onnxcl(model, feed, backend="gpu", units=frozenset({"plain bytes"})), [x // 41, (x / 14).round()], 0
    )


@pytest.fixture
def probed(monkeypatch, tmp_path):
    """The instruction that a new process would choose among some."""
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    context = open_context(choose_device(None))

    def best(*dots):
        monkeypatch.setattr(context, "traits", replace(context.traits, dots=dots))
        return dot_probe._best.__wrapped__(context)

    return best


@pytest.mark.slow
def test_instructions_that_crash_saturate_or_are_refused_are_passed_over(probed, monkeypatch):
    crashes = PLAIN_BYTES._replace(name="crashes", call="(__builtin_trap(), {sums})")
    saturates = PLAIN_BYTES._replace(
        name="saturates", call="{sums} + convert_short_sat((int)plain_dot({left}, {right}, 0))"
    )
    candidates = crashes, saturates, PLAIN_BYTES._replace(name="refused", call="no C"), SIGNED, PLAIN_BYTES
    assert probed(*candidates) is SIGNED
    monkeypatch.delattr(dot_probe, "Child")  # the cache has the answer
    assert probed(*candidates) is SIGNED


def test_without_a_child_process_no_instruction_is_trusted_and_nothing_is_kept(probed, monkeypatch, tmp_path):
    def refuse(**settings):
        raise OSError("no more processes")

    monkeypatch.setattr(dot_probe, "Child", refuse)
    assert probed(SIGNED) is None
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_stored_plan_does_not_serve_a_cpu_of_the_same_name_with_other_instructions(monkeypatch, tmp_path):
    """Its kernels would end the process there."""
    proto, feed = pack([products()[1]], 21)
    onnx.save(proto, model := tmp_path / "model.onnx")
    run_onnxcl(model, feed)
    compiled, build = [], planner.Planner._build
    monkeypatch.setattr(planner.Planner, "_build", lambda *given: compiled.append(1) or build(*given))
    run_onnxcl(model, feed)
    assert not compiled
    monkeypatch.setattr(archive, "instruction_sets", lambda: "flags: sse2")
    run_onnxcl(model, feed)
    assert compiled
