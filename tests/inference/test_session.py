import gc
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto
from onnx.helper import make_node, make_tensor_value_info

import onnxcl
from tests.support import assert_close, make_model, open_session, run_onnxcl, run_onnxruntime

WEIGHTS = np.arange(24, dtype=np.float32).reshape(3, 8) / 10 - 1


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 3), np.float32)


def dense():
    nodes = [make_node("MatMul", ["x", "w"], ["p"], name="layer"), make_node("Softmax", ["p"], ["y"], name="head")]
    model = make_model(nodes, {"x": rows(1)}, constants={"w": WEIGHTS})
    model.graph.input[0].CopyFrom(make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3]))
    model.graph.output[0].CopyFrom(make_tensor_value_info("y", TensorProto.FLOAT, ["batch", None]))
    onnx.helper.set_model_props(model, {"author": "a test"})
    return model


def expected(x):
    powers = np.exp(x @ WEIGHTS)
    return [powers / powers.sum(1, keepdims=True)]


@pytest.fixture(scope="module")
def session():
    return open_session(dense())


def test_a_model_opens_from_a_path_and_from_bytes(tmp_path):
    (path := tmp_path / "modèle un.ONNX").write_bytes(dense().SerializeToString())
    for source in (path, str(path), path.read_bytes()):
        assert_close(onnxcl.InferenceSession(source).run(["y"], {"x": rows(4)}), expected(rows(4)))


def test_inputs_outputs_and_metadata_read_as_in_onnxruntime(session):
    theirs = onnxruntime.InferenceSession(dense().SerializeToString())
    for method in ("get_inputs", "get_outputs"):
        ours, wanted = ([(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (session, theirs))
        assert ours == wanted
    for name, value in vars(session.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)


def test_once_a_size_has_varied_a_new_size_builds_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    session = open_session(dense(), "cpu")
    for count in (4, 9):
        session.run(None, {"x": rows(count)})
    built = session.stats().kernels_built
    for count in (2, 300, 1, 17, 4, 301):
        assert_close(session.run(None, {"x": rows(count)}), expected(rows(count)))
    assert session.stats().kernels_built == built > 0


def test_a_shape_that_arrives_as_data_varies_without_a_build(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    x = np.arange(24, dtype=np.float32)
    nodes = [
        make_node("Abs", ["shape"], ["computed"]),
        make_node("Reshape", ["x", "computed"], ["r"]),
        make_node("Transpose", ["r"], ["y"]),
    ]
    session, built = open_session(make_model(nodes, {"x": x, "shape": np.array([2, 12])}), "cpu"), []
    for shape in ([2, 12], [3, 8], [6, 4], [12, 2]):
        assert_close(session.run(None, {"x": x, "shape": np.array(shape)}), [x.reshape(shape).T])
        built.append(session.stats().kernels_built)
    assert built[1] == built[-1]
    with pytest.raises(onnxcl.Error, match="Reshape node 'r'"):
        session.run(None, {"x": x, "shape": np.array([5, 5])})


def test_shapes_compiles_before_the_first_call():
    assert onnxcl.InferenceSession(dense(), device="cpu", shapes={"x": (4, 3)}).stats().launches == 2


@pytest.mark.parametrize(
    "given",
    [rows(4).tolist(), rows(4).astype(">f4"), np.asfortranarray(rows(4)), np.repeat(rows(4), 2, 0)[::2], rows(0)],
    ids=["list", "byte-swapped", "column-major", "strided", "empty"],
)
def test_ordinary_arrays_are_accepted(session, given):
    assert_close(session.run(None, {"x": given}), expected(rows(len(given))))


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"X": rows(1)}, "no input 'X'. Its inputs are: 'x'"),
        ({}, "No value was given for the input 'x'"),
        ({"x": rows(1).astype(np.float64)}, r"has type float64.*astype\('float32'\)"),
        ({"x": rows(1)[0]}, r"has shape \(3,\), but the model wants \(batch, 3\). It lacks the batch axis"),
        ([rows(1)], "must be a dict"),
    ],
)
def test_a_wrong_input_is_named_with_the_fix(session, feed, message):
    with pytest.raises(onnxcl.InputError, match=message):
        session.run(None, feed)


def test_wrong_names_and_options_are_errors_of_ours(session):
    feed = {"x": rows(1)}
    for call in (lambda: session.run(3, feed), lambda: session.run([["y"]], feed), lambda: session.execute(feed, 3)):
        with pytest.raises(onnxcl.InputError, match="list of strings"):
            call()
    with pytest.raises(onnxcl.InputError, match="no option 'devise'"):
        onnxcl.check(dense(), devise="cpu")


@pytest.mark.parametrize("contents", [b"", b"hello, world", b"\x08\x07", dense().SerializeToString()[:-40]])
def test_a_file_that_is_no_model_is_refused(contents):
    with pytest.raises(onnxcl.ModelError, match="not an ONNX model"):
        onnxcl.InferenceSession(contents)


def test_a_cycle_is_an_invalid_model():
    nodes = [make_node("Add", ["x", "y"], ["a"]), make_node("Relu", ["a"], ["y"])]
    with pytest.raises(onnxcl.ModelError, match="depends on the node itself"):
        onnxcl.InferenceSession(make_model(nodes, {"x": rows(1)}))


def test_results_are_the_callers_to_keep():
    nodes = [make_node("Relu", ["x"], ["a"]), make_node("Identity", ["a"], ["b"]), make_node("Identity", ["x"], ["c"])]
    session = open_session(make_model(nodes, {"x": rows(2)}, ["a", "b", "c", "x", "w"], {"w": WEIGHTS}))
    x = rows(2)
    first = session.run(None, {"x": x})
    for result in session.run(None, {"x": x}):
        result[...] = 7
    assert_close([*first, x], [np.maximum(rows(2), 0)] * 2 + [rows(2), rows(2), WEIGHTS, rows(2)])


def test_results_stay_on_the_device_and_feed_the_next_call():
    session = open_session(make_model([make_node("Add", ["x", "x"], ["y"])], {"x": rows(2)}))
    results = [onnxcl.to_device(rows(2))]
    for _ in range(3):
        results.append(session.execute({"x": results[-1]})["y"])
    session.close()
    gc.collect()
    assert_close([np.asarray(x.wait()) for x in results], [rows(2) * 2**n for n in range(4)])
    results[0].free()
    with pytest.raises(onnxcl.InputError, match="freed"):
        results[0].numpy()
    with pytest.raises(onnxcl.InputError, match="closed"):
        session.run(None, {"x": rows(2)})


def test_a_bad_index_taints_what_is_computed_from_it_and_no_other_call():
    feed = {"x": rows(5), "i": np.array([0, 4])}
    session = open_session(make_model([make_node("Gather", ["x", "i"], ["y"], name="pick")], feed))
    bad = session.execute(feed | {"i": np.array([0, 5])})["y"]
    derived = session.execute({"x": bad, "i": np.array([0, 1])})["y"]
    assert_close(session.run(None, feed), [rows(5)[[0, 4]]])
    for read in (bad.wait, derived.numpy):
        with pytest.raises(onnxcl.InputError, match=r"Gather node 'pick'.*out of range"):
            read()


def test_a_bad_index_is_reported_by_its_own_call_alone_among_steady_ones():
    feed = {"x": rows(5), "i": np.array([0, 4])}
    session = open_session(make_model([make_node("Gather", ["x", "i"], ["y"], name="pick")], feed))
    for _ in range(2):
        assert_close(session.run(None, feed), [rows(5)[[0, 4]]])
        with pytest.raises(onnxcl.InputError, match=r"Gather node 'pick'.*out of range"):
            session.run(None, feed | {"i": np.array([0, 5])})
        assert_close([session.execute(feed)["y"].numpy()], [rows(5)[[0, 4]]])


def test_threads_that_share_a_session_get_their_own_results(session):
    results = {}

    def work(seed):
        results[seed] = [session.run(None, {"x": rows(2 + seed, seed)}) for _ in range(30)]

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(6):
        for result in results[seed]:
            assert_close(result, expected(rows(2 + seed, seed)))


def test_one_core_gives_the_same_result():
    session = onnxcl.InferenceSession(dense(), device="cpu", threads=1)
    assert_close(session.run(None, {"x": rows(9000)}), expected(rows(9000)))


def test_explain_and_profile_speak_in_the_models_names():
    session = onnxcl.InferenceSession(dense(), device="cpu")  # a GPU may join the two launches
    explanation, profile = session.explain({"x": rows(4)}), session.profile({"x": rows(4)})
    assert [(node.name, node.launches) for node in explanation.nodes] == [("layer", (0,)), ("head", (1,))]
    assert explanation.launches[0].flops == 2 * 4 * 3 * 8
    assert "2 nodes in 2 launches" in str(explanation)
    assert [kernel.nodes for kernel in profile.kernels] == [("layer",), ("head",)]
    assert [event["name"] for event in profile.chrome_trace()["traceEvents"]] == [
        x.kernel for x in explanation.launches
    ]


def test_a_long_sum_keeps_its_accuracy():
    feed = {"x": np.full((3, 1_000_003), 0.1, np.float32)}
    model = make_model([make_node("ReduceSum", ["x"], ["y"], keepdims=0)], feed)
    assert_close(run_onnxcl(model, feed), [np.asarray(feed["x"].sum(dtype=np.float64), np.float32)])


def test_an_initializer_that_is_also_an_input_can_be_overridden():
    model = dense()
    model.graph.input.append(make_tensor_value_info("w", TensorProto.FLOAT, [3, 8]))
    session = open_session(model)
    for feed in ({"x": rows(4)}, {"x": rows(4), "w": -WEIGHTS}):
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))


def test_freeing_a_result_leaves_the_input_that_it_came_from():
    x = onnxcl.to_device(rows(2))
    open_session(make_model([], {"x": rows(2)}, ["x"])).execute({"x": x}, donate=None)["x"].free()
    assert_close([x.numpy()], [rows(2)])


def test_a_result_too_large_for_the_host_is_our_error():
    model = make_model([make_node("Expand", ["x", "shape"], ["y"])], {"x": rows(1)}, constants={"shape": [2**44, 3]})
    with pytest.raises(onnxcl.DeviceError, match="memory"):
        run_onnxcl(model, {"x": rows(1)})
