"""Run by test_oclgrind.py inside the simulator: small models that between them reach every template and hook."""

import sys
from dataclasses import replace
from unittest import mock

import jinja2
import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.compiler import winograd
from onnxcl.plan.target import Options
from onnxcl.runtime.opencl import program
from onnxcl.runtime.opencl.context import Context, open_context
from onnxcl.runtime.opencl.device import choose_device
from tests.chips.chips import CHIPS
from tests.codegen.test_attention import attention as attention_model
from tests.codegen.test_bundles import branches, feed_of
from tests.codegen.test_oclgrind import IMPORTED, REACHED
from tests.codegen.test_procedures import suppression
from tests.codegen.test_relays import layers
from tests.codegen.test_tiles import INSTRUCTIONS, check_tiles, check_transposed_tiles, of, whole_and_shared
from tests.compiler.test_integer_products import convolutions
from tests.gradients.test_operators import check, given, one
from tests.operators import packing
from tests.operators.microsoft import test_group_query
from tests.operators.microsoft.test_block_quantized import lookups, product
from tests.operators.node_cases import pack
from tests.operators.packing import Case, Fixed, normal
from tests.random_graphs import RandomGraph
from tests.support import assert_close, make_model, open_session, run_onnxcl, run_onnxruntime

DEVICE = "oclgrind"
EMULATED = Options("tf32", backend="gpu", units=frozenset({"emulated"}))
# The simulator has both extensions, so their use is made an error. Halves may still be stored, as on any device.
WITHOUT_EXTENSIONS = "#undef cl_khr_fp16\n#undef cl_khr_fp64\n#define double no_fp64\n"


def tiles(everything):
    chosen = slice(None, None, 1 if everything else 10)
    check_tiles(DEVICE, Options(backend="gpu"), chosen, channels=9, features=18)
    check_tiles(DEVICE, Options(backend="cpu"), slice(1), channels=9, features=18)
    check_tiles(DEVICE, EMULATED, slice(1), channels=9, features=18)


def families(everything):
    options = Options(backend="gpu", units=frozenset({"direct"}))
    check_tiles(DEVICE, options, of("direct", 1 if everything else 4), channels=9, features=18)
    if everything:
        check_transposed_tiles(DEVICE, options, of("direct", 9), batch=2)


def instructions(everything):
    for name in INSTRUCTIONS if everything else INSTRUCTIONS[:1]:
        options = Options("fp16", backend="gpu", units=frozenset({f"emulated {name}"}))
        check_tiles(DEVICE, options, slice(1), channels=9, features=18, operands="fp16")


def portable_attention(everything):
    model, feed = attention_model(37, 70, 20, 70) if everything else attention_model(5, 21, 5, 6)
    for backend in ("gpu", "cpu"):
        assert_close(run_onnxcl(model, feed, DEVICE, backend=backend), run_onnxruntime(model, feed))


def shared_tiles(everything):
    for precision, channels in (("tf32", 40), ("fp16", 72))[: 1 + everything]:
        options = replace(EMULATED, precision=precision)
        check_tiles(DEVICE, options, lambda tiles: whole_and_shared(tiles)[1:], channels, features=8, cores=64)


def transposed_tiles(everything):
    check_transposed_tiles(DEVICE, EMULATED, slice(1), batch=2)


def relays(everything):
    model, feed = layers(), {"i": np.arange(20) % 9}
    for precision, units in (("fp32", ()), ("tf32", ("emulated",)))[: 1 + everything]:
        ours = run_onnxcl(model, feed, DEVICE, precision, units=frozenset(units), relays=True)
        assert_close(ours, run_onnxruntime(model, feed), 2e-3)


def bundles(everything):
    model, feed = branches(16), feed_of(9, 16)
    assert_close(run_onnxcl(model, feed, DEVICE, bundles=True), run_onnxruntime(model, feed))


def teams(everything):
    for shape, axis in (((3, 203), 1), ((2, 70, 8), 1), ((67, 3), 0)):
        feed = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        model = make_model([make_node("Softmax", ["x"], ["y"], axis=axis)], feed)
        assert_close(run_onnxcl(model, feed, DEVICE), run_onnxruntime(model, feed))
    # With 1,024 work-items, the places for these two reductions would not fit 32 KB.
    feed = {"x": np.zeros((1, 1024, 16), np.float16)}
    model = make_model([make_node("Softmax", ["x"], ["y"], axis=1)], feed)
    assert_close(run_onnxcl(model, feed, DEVICE), [np.full((1, 1024, 16), 1 / 1024, np.float16)])


def quotients(everything):
    feed = {"x": np.arange(40, dtype=np.float32) * 7, "d": np.full(40, 7, np.float32)}
    model = make_model([make_node("Div", ["x", "d"], ["q"]), make_node("Floor", ["q"], ["y"])], feed)
    assert_close(run_onnxcl(model, feed, DEVICE), [np.arange(40, dtype=np.float32)], 0)


def gradients(everything):
    """Unpacked and transposed sides, split sums, and Winograd's squares."""
    for backend in ("gpu", "cpu"):
        is_thorough = everything or backend == "gpu"
        if is_thorough:
            check(*one("MatMul", given((130, 12), (12, 20))), device=DEVICE, backend=backend)
        for size in (None, 4) if is_thorough else (4,):
            with mock.patch.object(winograd, "choose_size", return_value=size):
                check(*one("Conv", given((2, 4, 5, 3), (4, 4, 3, 3)), pads=[1] * 4), device=DEVICE, backend=backend)


def scatters(everything):
    feed = {"x": np.zeros((300, 4), np.float32), "i": np.arange(270).reshape(-1, 1) % 99, "u": np.ones((270, 4), "f")}
    feed["u"] *= np.arange(270)[:, None]
    nodes = [make_node("ScatterND", ["x", "i", "u"], [name], reduction=name) for name in ("none", "add")]
    model = make_model(nodes, feed, ["none", "add"])
    for backend in ("gpu", "cpu"):
        assert_close(run_onnxcl(model, feed, DEVICE, backend=backend), run_onnxruntime(model, feed))


def selections(everything):
    cases = [Case("TopK", normal(1, 135), Fixed([45]), outputs=2), Case("CumSum", normal(3, 21), Fixed(0))]
    model, feed = packing.pack([*cases, suppression(1, 270 if everything else 30, 99, 0.02, 9)], 21)
    for backend in ("gpu", "cpu"):
        assert_close(run_onnxcl(model, feed, DEVICE, backend=backend), run_onnxruntime(model, feed))


def attention(everything):
    model, feed = attention_model(67, 70) if everything else attention_model(19, 21)
    for precision in ("fp16", "tf32")[: 1 + everything]:
        ours = run_onnxcl(model, feed, DEVICE, precision, units=frozenset({"emulated"}))
        assert_close(ours, run_onnxruntime(model, feed), 2e-3)


def loops(everything):
    """With one thread, since the simulator takes data that is handed over by an atomic counter for a race."""
    feed, weights = (
        {"x": np.linspace(-1, 1, 30, dtype="f").reshape(5, 2, 3)},
        {"w": np.full((1, 20, 3), 0.1, "f"), "r": np.full((1, 20, 5), 0.2, "f")},
    )
    model = make_model([make_node("LSTM", ["x", "w", "r"], ["y"], hidden_size=5)], feed, constants=weights)
    for backend in ("gpu", "cpu"):
        session = onnxcl.InferenceSession(
            model, device=DEVICE, fallback="error", threads=1, _options=Options(backend=backend)
        )
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))


def packed_weights(everything):
    cases = [product(1, 40, 5, 4, 16, "packed"), product(6, 40, 5, 8, 32)]
    if everything:
        cases += [product(3, 70, 19, 2, 16, "float"), product(5, 40, 5, accuracy_level=4), lookups()[1]]
    model, feed = pack(cases, 21)
    for backend in ("gpu", "cpu"):
        ours = run_onnxcl(model, feed, DEVICE, backend=backend, units=frozenset({"fma", "plain bytes"}))
        assert_close(ours[:2], run_onnxruntime(*pack(cases[:2], 21)))


def integers(everything):
    model, feed = packing.pack(convolutions() if everything else convolutions()[4:5], 21)
    for backend in ("gpu", "cpu"):
        ours = run_onnxcl(model, feed, DEVICE, backend=backend, units=frozenset({"fma"}))
        assert_close(ours, packing.run_reference(model, feed))


def caches(everything):
    """A token is written into a cache, which is then read in parts."""
    lengths, heads = ([256, 70], (9, 1)) if everything else ([35], (2, 1))
    for backend in ("gpu", "cpu"):
        run = test_group_query.on_device({"device": DEVICE, "backend": backend}, donates=True)
        test_group_query.assert_agree(run, [test_group_query.attention(1, lengths, heads=heads)])


def bad_indices(everything):
    feed = {"x": np.ones((5, 8), np.float32), "i": np.array([2, 5, -6, 2**40])}
    with pytest.raises(onnxcl.InputError, match="out of range"):
        run_onnxcl(make_model([make_node("Gather", ["x", "i"], ["y"])], feed), feed, DEVICE)


def graphs(everything):
    small = (graph for seed in range(999) if (graph := RandomGraph(seed, 6)).values["x"].size < 400)
    for number, graph in zip(range(40 if everything else 4), small, strict=False):
        session = open_session(graph.model, DEVICE, backend=("gpu", "gpu", "cpu")[number % 3])
        for feed in (graph.feed(2), graph.feed(3)):
            assert_close(session.run(None, feed), run_onnxruntime(graph.model, feed), 1e-4)


def main(part, extent, kind):
    used, built = set(), []
    load, compile_, target = jinja2.Environment.get_template, program._compile, Context.target

    def loading(environment, name, *more):
        used.add(name.removesuffix(".cl"))
        return load(environment, name, *more)

    def compiling(device, source, flags):
        built.append(source)
        assert kind != "modest" or "cl_khr_fp16" not in source
        return compile_(device, WITHOUT_EXTENSIONS * (kind == "modest") + source, flags)

    def targeting(device, options):
        own = replace(target(device, options), is_processor=part == "loops" and options.backend == "cpu")
        if kind == "mali":
            own = replace(own, gpu_costs=CHIPS["spirv"].target("fp32").gpu_costs, splits_launches=True)
        return replace(own, lacking=own.lacking | {"double"}) if kind == "modest" else own

    jinja2.Environment.get_template, program._compile, Context.target = loading, compiling, targeting
    handle = open_context(choose_device(DEVICE)).handle
    limits = handle.max_work_group_size, handle.local_mem_size, handle.max_mem_alloc_size
    assert kind != "modest" or limits == (256, 2**15, 2**27), limits
    globals()[part](everything=extent == "all")
    assert used >= REACHED[part], f"not reached: {REACHED[part] - used}"
    # A template may be rendered and then passed over. A kernel's name begins with its template's.
    for name in (name.split("/")[1] for name in REACHED[part] - IMPORTED):
        assert any(f" {name}_" in source for source in built), f"not built: {name}"
    print("finished")


if __name__ == "__main__":
    main(*sys.argv[1:])
