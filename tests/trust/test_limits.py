"""Models that are built to take for ever, or to overflow something, meet a stated limit."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.helper import make_empty_tensor_value_info, make_function, make_graph, make_node

import onnxcl
from onnxcl.importer.validation import MOST_NESTING
from tests.support import assert_close, make_model, open_session, run_onnxcl, run_onnxruntime

X = np.float32([[1, -2, 3], [4, 5, -6]])
FEED = {"x": X}


def one(op, *inputs, x=X, opset=18, **attributes):
    constants = {f"c{n}": value for n, value in enumerate(inputs)}
    return make_model([make_node(op, ["x", *constants], ["y"], **attributes)], {"x": x}, ["y"], constants, opset)


def calling(bodies):
    """y = f0(x), where function n is the chain of the operators in `bodies[n]`."""
    model = make_model([make_node("f0", ["x"], ["y"], domain="local")], FEED)
    model.opset_import.add(domain="local", version=1)
    for n, ops in enumerate(bodies):
        nodes = [make_node(op, [f"v{k}"], [f"v{k + 1}"], domain="local" * op.islower()) for k, op in enumerate(ops)]
        model.functions.append(make_function("local", f"f{n}", ["v0"], nodes[-1].output, nodes, model.opset_import))
    return model


def nested(depth):
    model = make_model([], FEED, ["y0"], {"yes": np.array(True)})
    graph = model.graph
    for n in range(depth):
        other = make_graph([make_node("Abs", ["x"], ["z"])], "else", [], [make_empty_tensor_value_info("z")])
        inner = make_graph([], "then", [], [make_empty_tensor_value_info(f"y{n + 1}")])
        graph.node.append(make_node("If", ["yes"], [f"y{n}"], else_branch=other, then_branch=inner))
        graph = graph.node[0].attribute[1].g
    graph.node.append(make_node("Neg", ["x"], [f"y{depth}"]))
    return model


def gradients_of_each_other():
    domain = "ai.onnx.preview.training"
    nodes = [make_node("Gradient", ["x"], [a], domain=domain, xs=["x"], y=b) for a, b in ("yz", "zy")]
    model = make_model(nodes, FEED)
    model.opset_import.add(domain=domain, version=1)
    return model


def sum_of_expanded(shape):
    nodes = [make_node("Expand", ["x", "shape"], ["many"]), make_node("ReduceSum", ["many"], ["y"])]
    return make_model(nodes, FEED, constants={"shape": shape})


def wide_window():
    nodes = [make_node("Reshape", ["x", "shape"], ["a"]), make_node("LRN", ["a"], ["y"], size=2**31)]
    return make_model(nodes, FEED, constants={"shape": [1, 2, 3, 1]})


def pieces_of_nothing():
    nodes = [make_node("Reshape", ["none", "shape"], ["a"], allowzero=1), make_node("SplitToSequence", ["a"], ["y"])]
    return make_model(nodes, FEED, constants={"none": X[:0], "shape": [2**39, 0]})


def doubling(times):
    nodes = [make_node("Expand", ["c", "shape"], ["v0"])]
    nodes += [make_node("Concat", [f"v{n}"] * 2, [f"v{n + 1}"], axis=0) for n in range(times)]
    return make_model(nodes, FEED, [f"v{times}"], {"c": X[0, :1], "shape": [8192]})


def with_names(name):
    data = one("Neg").SerializeToString()
    return data.replace(b"\x01y", b"\x01" + name)


IMAGE = X.reshape(1, 1, 6)
CASES = {
    "functions that double": (lambda: calling([*([f"f{n + 1}"] * 2 for n in range(25)), ["Neg"]]), "262,144 nodes"),
    "a function that calls itself": (lambda: calling([["f1"], ["f0"]]), "'f0' calls itself"),
    "deep functions": (lambda: calling([*([f"f{n + 1}"] for n in range(2000)), ["Neg"]]), "more than 30 deep"),
    "deep subgraphs": (lambda: nested(1000), "more than 30 deep"),
    "gradients of each other": (gradients_of_each_other, "depends on the node itself"),
    "a sum without end": (lambda: sum_of_expanded([2**44, 2, 3]), "Expand node 'many'.*2⁴⁰ elements"),
    "a size that wraps": (lambda: sum_of_expanded([2**32, 2**32, 2, 3]), "2⁴⁰ elements"),
    "many axes": (lambda: one("Reshape", [1] * 70 + [6]), "Reshape node 'y'.*limit is 32"),
    "a constant that doubles": (lambda: doubling(60), "2⁴⁰ elements"),
    "pieces of nothing": (pieces_of_nothing, "SplitToSequence node 'y'.*1,048,576"),
    "padding that wraps": (lambda: one("Pad", [0, 2**63 - 1, 0, 2**63 - 1]), "Pad node 'y'.*2⁴⁰"),
    "an infinite depth": (lambda: one("OneHot", np.float32("inf"), X[0, :2]), "OneHot node 'y'.*inf is not a whole"),
    "a window without end": (wide_window, "LRN node 'y'.*16,777,216"),
    "a flag of 2": (lambda: one("ReduceMax", keepdims=2), "ReduceMax node 'y'.*'keepdims' must be 0 or 1"),
    "a fraction as a size": (lambda: one("Reshape", [2.5, 3.0]), "Reshape node 'y'.*shape cannot have the type"),
    "a graph as an axis": (lambda: one("Flatten", axis=make_graph([], "g", [], [])), "'axis' must have the type INT"),
    "a missing input": (lambda: make_model([make_node("Min", ["x", ""], ["y"])], FEED), "input 1 is left out"),
    "a name that is no UTF-8": (lambda: with_names(b"\xff"), "is not text"),
    "a name like ours": (lambda: with_names(b"\0"), "is not text"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_model_meets_its_limit(case):
    make, message = CASES[case]
    with pytest.raises(onnxcl.Error, match=message):
        onnxcl.InferenceSession(make()).run(None, FEED)


def test_nesting_up_to_the_limit_works():
    for model in (nested(MOST_NESTING), calling([*([f"f{n + 1}"] for n in range(MOST_NESTING - 1)), ["Neg"]])):
        assert_close(run_onnxcl(model.SerializeToString(), FEED), [-X])


def test_a_functions_defaults_hold_at_any_depth():
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18, "local": 1]>
        g (float[2,3] x) => (float[2,3] a, float[2,3] b, float[2,3] c) {{
            a = local.Leak(x) b = local.Outer(x) c = local.Outer<given = 3.0>(x) }}
        {header} Outer <given> (p) => (q) {{ q = local.Leak<slope: float = @given>(p) }}
        {header} Leak <slope: float = 0.5> (p) => (q) {{ n = Identity(p) q = LeakyRelu<alpha: float = @slope>(n) }}""")
    assert_close(run_onnxcl(model, FEED), [np.where(X < 0, X * slope, X) for slope in (0.5, 0.5, 3)])


def test_a_stride_beyond_any_index_is_refused_or_right():
    for stride in (2**31, 2**32 + 1, 2**63 - 1):
        model = one("Conv", np.float32([[[1, 2]]]), x=IMAGE, strides=[stride])
        try:
            assert_close(run_onnxcl(model, {"x": IMAGE}), [np.float32([[[-3]]])])
        except onnxcl.ModelError as error:
            assert stride > 2**56 and "beyond 2⁵⁶" in str(error)


def test_a_later_call_cannot_overflow_a_plan_for_any_size():
    nodes = [make_node("Expand", ["x", "shape"], ["many"]), make_node("ReduceSum", ["many"], ["y"], keepdims=0)]
    session = open_session(make_model(nodes, FEED | {"shape": np.arange(4)}))
    for a, b in ((4, 5), (6, 7)):
        assert session.run(None, FEED | {"shape": np.array([a, b, 2, 3])})[0] == a * b * 5
    with pytest.raises(onnxcl.Error, match="2⁴⁰"):
        session.run(None, FEED | {"shape": np.array([2**32, 2**32, 2, 3])})


def test_sizes_made_from_sizes_do_not_double_in_length():
    nodes = [make_node("Shape", ["x"], ["v0"])]
    for n in range(24):
        nodes += [make_node("Div", [f"v{n}", by], [f"{by}{n}"]) for by in ("two", "three")]
        nodes.append(make_node("Add", [f"two{n}", f"three{n}"], [f"sum{n}"]))
        nodes.append(make_node("Add", [f"sum{n}", "three"], [f"v{n + 1}"]))
    model = make_model(nodes, {"x": X[0]}, ["v24"], {"two": 2, "three": 3})
    session = open_session(model)
    for x in (np.zeros(size, np.float32) for size in (5000, 70000)):
        assert_close(session.run(None, {"x": x}), run_onnxruntime(model, {"x": x}))


def test_a_long_chain_of_views_compiles():
    nodes = []
    for n in range(150):
        nodes += [make_node("Transpose", [f"v{n}"], [f"t{n}"]), make_node("Reshape", [f"t{n}", "shape"], [f"v{n + 1}"])]
    model = make_model(nodes, {"v0": X}, ["v150"], {"shape": [2, 3]})
    assert_close(run_onnxcl(model, {"v0": X}), run_onnxruntime(model, {"v0": X}))


def test_a_crash_of_onnxruntime_is_an_error_and_the_next_call_works():
    """Its Unique aborts on an empty axis. Strings make that node fall back."""
    text = np.array([["b", "a"], ["b", "a"]], object)
    session = onnxcl.InferenceSession(one("Unique", x=text, axis=0), fallback="allow")
    try:
        assert session.run(None, {"x": text[:, :0]})[0].size == 0
    except onnxcl.InputError as error:
        assert "Unique node 'y'" in str(error)
    assert session.run(None, {"x": text})[0].tolist() == [["b", "a"]]


@pytest.mark.slow
def test_tensors_past_two_to_the_31_elements_work():
    """An input, an intermediate and results of 2 GB each, through a map, a transpose, a reduction and a gather."""
    height, width = 2**16 + 3, 2**15 + 5
    x = (np.arange(height) % 101).astype(np.uint8)[:, None] + (np.arange(width) % 97).astype(np.uint8)
    x[-1, -2], picks = 250, np.array([0, 2**31 - 1, 2**31, x.size - 2, -1])
    nodes = [
        make_node("Add", ["x", "one"], ["y"]),
        make_node("ReduceMax", ["y", "last"], ["most"], keepdims=0),
        make_node("Reshape", ["y", "last"], ["flat"]),
        make_node("Gather", ["flat", "picks"], ["picked"]),
        make_node("Transpose", ["x"], ["turned"]),
    ]
    feed = {"x": x, "picks": picks}
    session = open_session(
        make_model(nodes, feed, ["y", "most", "picked", "turned"], {"one": np.uint8(1), "last": [-1]})
    )
    if (
        onnxcl.runtime.opencl.context.open_context(session.device).allocation_bytes < x.size
        or session.device.memory < 4 * x.size
    ):
        pytest.skip("the device cannot hold such tensors")
    y, most, picked, turned = session.run(None, feed)
    assert x.size > 2**31 and picked.tolist() == (x.ravel()[picks] + 1).tolist()
    assert np.array_equal(most, x.max(1) + 1)
    for start in range(0, height, 1024):
        rows = slice(start, start + 1024)
        assert np.array_equal(y[rows], x[rows] + 1) and np.array_equal(turned[:, rows], x[rows].T)
