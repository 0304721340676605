"""If, Loop and Scan, in line and driven by the host, against onnxruntime."""

import numpy as np
import onnx.parser
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.runtime.array import Array
from tests.support import assert_close, lower_whole, make_model, open_session, run_onnxruntime

X = np.random.default_rng(0).standard_normal((4, 3, 2)).astype(np.float32)


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "ai.onnx.ml": 3]> model {text}')


def agree(model, *feeds):
    session = open_session(model)
    for feed in feeds:
        feed = {name: np.asarray(x) for name, x in feed.items()}
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    return session


def driven(session, feed):
    return [node.op_type for node in session.explain(feed).nodes if node.is_driven]


BRANCHES = parse("""(float[A, B, C] x, bool c) => (float[] y) <float w = {3}> {
    two = Constant <value_float = 2.0> ()
    a = Relu(x)
    b = If (c) <
        then_branch = yes () => (float[] t) { t = Mul(a, w) },
        else_branch = no () => (float[] e) { m = Add(x, two)  e = ReduceSum <keepdims = 0> (m) }>
    y = Neg(b)
}""")


def test_each_branch_sees_outer_values_and_compiles_once():
    session = agree(BRANCHES, {"x": X, "c": True}, {"x": X, "c": False})
    built = session.stats().kernels_built
    for condition in (True, False, True):
        session.run(None, {"x": X, "c": np.array(condition)})
    assert session.stats().kernels_built == built
    explanation = session.explain({"x": X, "c": np.array(True)})
    (inner,) = explanation.nodes[2].body
    assert (inner.op_type, len(inner.launches)) == ("Mul", 1)
    assert session.stats().launches == len(explanation.launches) == 3
    assert "driven by the host" in str(explanation)
    assert ("t",) in [kernel.nodes for kernel in session.profile({"x": X, "c": np.array(True)}).kernels]


def test_a_condition_on_shapes_is_decided_while_lowering():
    model = parse("""(float[N] x) => (float[] y) <int64 three = {3}> {
        n = Size(x)
        c = Greater(n, three)
        b = If (c) <then_branch = yes () => (float[] t) { t = Neg(x) },
                    else_branch = no () => (float[] e) { e = Abs(x) }>
        y = Add(b, x)
    }""")
    session = agree(model, *({"x": X.reshape(-1)[:size]} for size in (5, 6, 3, 7)))
    assert session.stats().launches == 1


DOUBLING = parse("""(int64 limit, bool go, float[N] x) => (float[] y, float[] sums) <float most = {40}> {
    y, sums = Loop (limit, go, x) <body = turn (int64 i, bool c, float[] s) => (bool d, float[] t, float total) {
        t = Concat <axis = 0> (s, s)
        total = ReduceSum <keepdims = 0> (t)
        d = Less(total, most)
    }>
}""")


WALK = parse("""(int64 limit, int64[N] links, int64 start) => (int64[] last, int64[] path, float[] seen, int64[] same)
    <bool go = {1}, int64 zero = {0}> {
    none = SequenceEmpty()
    last, list, same, path = Loop (limit, go, start, none, start) <body = turn
        (int64 i, bool c, int64 at, seq(float) before, int64 kept)
        => (bool d, int64 next, seq(float) after, int64 still, int64 sum) {
        next = Gather(links, at)
        size = Size(links)
        d = Less(next, size)
        number = Cast <to = 1> (i)
        after = SequenceInsert(before, number)
        still = Identity(kept)
        sum = Add(at, i)
    }>
    seen = ConcatFromSequence <axis = 0, new_axis = 1> (list)
}""")


def test_a_loop_whose_condition_is_data_runs_many_iterations_to_a_stage():
    """An iteration after the last would index beyond the links."""
    links = np.arange(300) + 1
    ends = [(999, 299), (999, 173), (999, 172), (999, 171), (1, 0), (127, 0), (128, 0), (129, 0), (2**63 - 1, 0)]
    session = agree(WALK, *({"limit": limit, "links": links, "start": start} for limit, start in ends))
    feed = {"limit": np.array(999), "links": links, "start": np.array(0)}
    assert len(session._runners[0].run(feed, to_host=True)[1]) < 10
    with pytest.raises(onnxcl.InputError, match=r"Gather.*out of range"):
        session.run(None, feed | {"links": np.where(links == 200, -999, links)})


def test_a_loop_ends_on_its_count_or_its_condition_and_may_change_shapes():
    x = np.array([1, 2], np.float32)
    feeds = [{"limit": limit, "go": go, "x": x} for limit, go in ((99, True), (2, True), (0, True), (5, False))]
    session = agree(DOUBLING, *feeds)
    built = session.stats().kernels_built
    y, _ = session.run(None, {"limit": np.array(99), "go": np.array(True), "x": x / 2})
    assert (y.size, session.stats().kernels_built) == (64, built)


def counted(condition, limit="limit"):
    return parse(f"""(int64 limit, float[T, 3, 2] x, float[3, 2] h) => (float[] y, float[] all)
        <bool go = {{1}}, int32 zero = {{0}}, int32 one = {{1}}, int32 two = {{2}}, int64 big = {{2147483647}}> {{
        shape = Shape <end = 1> (x)
        long = Squeeze(shape)
        length = Cast <to = 6> (long)
        n, y, all = Loop ({limit}, go, zero, h) <body = turn (int64 i, bool c, int32 t, float[3, 2] s)
                                                         => (bool d, int32 u, float[3, 2] r, float[3, 2] o) {{
            row = Gather(x, t)
            sum = Add(row, s)
            r = Tanh(sum)
            o = Neg(r)
            u = Add(t, one)
            {condition}
        }}>
    }}""")


@pytest.mark.parametrize(
    "condition",
    [
        "d = Identity(c)",
        "d = Less(u, length)",
        "d = Less(t, two)",
        "d = LessOrEqual(u, two)",
        "k = Add(u, u)  d = Greater(length, k)",
        "d = Less(u, zero)",
        "d = Not(c)",
        "a = Cast <to = 1> (u)  b = Cast <to = 1> (length)  d = Less(a, b)",
        "a = Less(u, length)  b = Less(i, big)  d = And(a, b)",
    ],
)
@pytest.mark.parametrize("limit", [0, 1, 4])
def test_a_loop_that_only_counts_is_lowered_in_line(condition, limit):
    model, feed = counted(condition), {"limit": np.array(limit), "x": X, "h": X[0]}
    results = lower_whole(model, feed).evaluate(feed)
    assert_close([results["y"], results["all"]], run_onnxruntime(model, feed))


def test_a_counted_loop_serves_any_length_without_reading_back(monkeypatch):
    feeds = [{"limit": np.array(0), "x": np.tile(X, (n, 1, 1)), "h": X[0]} for n in (1, 2, 3)]
    session = agree(counted("d = Less(u, length)", limit="big"), *feeds[:2])
    built = session.stats().kernels_built
    monkeypatch.setattr(Array, "numpy", None)
    assert session.execute(feeds[2])["all"].shape == (12, 3, 2)
    assert session.stats().kernels_built == built


@pytest.mark.parametrize("through", ["Identity(b)", "SequenceAt(list, first)"])
def test_scan_heeds_axes_and_directions(through):
    """A body that needs a sequence cannot be lowered in line."""
    model = parse(f"""(float[4, 2] h, float[4, T, 2] x, float[4, ?, ?] z)
                      => (float[4, 2] y, float[4, 2, T] all, float[4, T, 2] given) <int64 first = {{0}}> {{
        y, all, given = Scan (h, x, z) <
            num_scan_inputs = 2, scan_input_axes = [1, -1], scan_input_directions = [0, 1],
            scan_output_axes = [-1, 1], scan_output_directions = [1, 0],
            body = turn (float[4, 2] s, float[4, 2] a, float[4, 2] b)
                        => (float[4, 2] t, float[4, 2] o, float[4, 2] p) {{
                m = Mul(s, a)
                t = Sub(m, b)
                o = Identity(t)
                list = SequenceConstruct(b)
                p = {through}
            }}>
    }}""")
    feed = {"h": X[:, 0], "x": X, "z": X.transpose(0, 2, 1) + 1}
    session = agree(model, feed)
    assert driven(session, feed) == ["Scan"] * ("Sequence" in through)
    empty = session.run(None, feed | {"x": X[:, :0], "z": feed["z"][..., :0]})
    assert [x.shape for x in empty] == [(4, 2), (4, 2, 0), (4, 0, 2)]
    with pytest.raises(onnxcl.ModelError, match=r"Scan node 'y'.*equally long"):
        session.run(None, feed | {"z": X[..., :1]})


def test_the_oldest_scan_runs_each_sample_for_its_own_length():
    text = """(int64[B] lengths, float[B, 2] h, float[B, T, 2] x) => (float[B, 2] y, float[B, T, 2] all) {
        y, all = Scan (lengths, h, x) <num_scan_inputs = 1, directions = [1],
            body = turn (float[2] s, float[2] a) => (float[2] t, float[2] o) { t = Sub(a, s)  o = Identity(t) }>
    }"""
    agree(parse(text, opset=8), {"lengths": [3, 1, 2, 3], "h": X[:, 0], "x": X})


def test_states_may_stand_still_or_change_places():
    text = """(float[3, 2] x, float[3, 2] z, float[3, 2] w) => (float[3, 2] a, float[3, 2] b, float[3, 2] v) {
        three = Constant <value_int = 3> ()
        v, a, b = Loop (three, "", w, x, z) <body = turn (int64 i, bool c, float[3, 2] k, float[3, 2] p, float[3, 2] q)
                                                         => (bool d, float[3, 2] l, float[3, 2] r, float[3, 2] s) {
            d = Identity(c)
            l = Identity(k)
            r = Identity(q)
            s = Add(p, k)
        }>
    }"""
    feed = {"x": X[0], "z": X[1], "w": X[2]}
    assert driven(agree(parse(text), feed), feed) == []


def test_loops_nest():
    text = """(float[3, 2] x) => (float[3, 2] y) <int64 three = {3}> {
        y = Loop (three, "", x) <body = outer (int64 i, bool c, float[3, 2] s) => (bool d, float[3, 2] t) {
            d = Identity(c)
            t = Loop (three, "", s) <body = inner (int64 j, bool e, float[3, 2] u) => (bool f, float[3, 2] v) {
                f = Identity(e)
                k = Mul(i, j)
                w = Cast <to = 1> (k)
                p = Add(u, w)
                v = Mul(p, x)
            }>
        }>
    }"""
    agree(parse(text), {"x": X[0]})


def test_each_turn_draws_its_own_random_numbers():
    text = """(int64 n) => (float[] all) {
        all = Loop (n, "") <body = turn (int64 i, bool c) => (bool d, float[2] r) {
            d = Identity(c)
            r = RandomUniform <shape = [2]> ()
        }>
    }"""
    assert np.unique(open_session(parse(text)).run(None, {"n": np.array(3)})[0]).size == 6


def test_a_draw_is_the_same_in_every_stage():
    text = """(float[N] x) => (float[] early, float[] late) <int64[1] flat = {-1}, float zero = {0}> {
        early = RandomUniform <shape = [4]> ()
        places = NonZero(x)
        count = Size(places)
        number = Cast <to = 1> (count)
        nothing = Mul(number, zero)
        late = Add(early, nothing)
    }"""
    early, late = open_session(parse(text)).run(None, {"x": X[0, 0]})
    np.testing.assert_array_equal(early, late)


def branching(then):
    return parse(f"""(float[2] x, bool c) => (float[2] y) <int64[2] far = {{0, 7}}, float[3] odd = {{1, 2, 3}}> {{
        y = If (c) <then_branch = yes () => (float[2] t) {{ t = {then} }},
                    else_branch = no () => (float[2] e) {{ e = Neg(x) }}>
    }}""")


def test_a_fallback_inside_a_body_is_reported():
    model, feed = branching("ai.onnx.ml.Binarizer(x)"), {"x": X[0, 0], "c": np.array(True)}
    with pytest.raises(onnxcl.UnsupportedError, match="Binarizer node 't' inside If node 'y'"):
        open_session(model)
    with pytest.warns(onnxcl.FallbackWarning, match="Binarizer"):
        session = onnxcl.InferenceSession(model)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert "no lowering" in session.explain(feed).nodes[0].fallback


@pytest.mark.parametrize(("then", "error"), [("Gather(x, far)", onnxcl.InputError), ("Add(x, odd)", onnxcl.ModelError)])
def test_an_error_inside_a_body_names_the_node_and_needs_the_branch_to_be_taken(then, error):
    session = open_session(branching(then))
    assert_close(session.run(None, {"x": X[0, 0], "c": np.array(False)}), [-X[0, 0]])
    with pytest.raises(error, match=r"^\w+ node 't' inside If node 'y'"):
        session.run(None, {"x": X[0, 0], "c": np.array(True)})


def test_a_body_that_reads_an_undefined_value_is_invalid():
    with pytest.raises(onnxcl.ModelError, match="'nowhere', which nothing defines"):
        open_session(branching("Neg(nowhere)"))


@pytest.mark.slow
@pytest.mark.parametrize("backwards", [False, True])
def test_a_keras_gru_needs_no_host(backwards, monkeypatch):
    import keras

    layer = keras.layers.GRU(5, return_sequences=True, go_backwards=backwards)
    network = keras.Sequential([keras.Input((None, 2)), layer])
    session = open_session(onnxcl.convert(network))
    monkeypatch.setattr(Array, "numpy", None)
    for x in (X, np.tile(X, (1, 3, 1))):
        feed = {session.get_inputs()[0].name: x}
        assert_close(session.run(None, feed), [np.asarray(network(x))])
        assert driven(session, feed) == []


def test_a_branch_reads_a_large_host_array_as_it_was_when_the_call_was_made():
    def branch(kind):
        outputs = [onnx.helper.make_empty_tensor_value_info(kind)]
        return onnx.helper.make_graph([make_node(kind, ["x"], [kind])], kind, [], outputs)

    x = np.arange(50_000)
    node = make_node("If", ["c"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs"))
    session, results = open_session(make_model([node], {"x": x, "c": np.array(True)})), []
    for turn in range(4):
        results.append(session.execute({"x": x, "c": np.array(turn % 2 == 0)})["y"])
        x += 1
    assert_close([y.numpy() for y in results], [(np.arange(50_000) + n) * (-1) ** (n + 1) for n in range(4)])
