"""What a model says stays data: its names steer nothing, and it reads no file outside its folder."""

import json
import zipfile

import numpy as np
import onnx
import pytest
from onnx.helper import make_empty_tensor_value_info, make_function, make_graph, make_node

import onnxcl
from onnxcl.cli import main
from onnxcl.data.tensor_files import write_tensors
from tests.inference.services import answer, dense, rows, weights
from tests.support import assert_close, make_model, open_session

ODD = "*/ #error $name {{ 1/0 }} [/red] \x1b[2J\x9b\u202e\r\n$(exit) ../marker"
X = np.float32([[-1, 2, 3], [4, 5, -6]])
SECRET = np.float32([7, 8, 9])


def odd_model(*more):
    x, w, a, y = (ODD + name for name in "xway")
    nodes = [make_node("MatMul", [x, w], [a], ODD), make_node("Softmax", [a], [y], ODD + "2"), *more]
    model = make_model(nodes, {x: X}, [nodes[-1].output[0]], {w: X.T})
    model.graph.name = model.producer_name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = ODD
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 3
    return model


def is_inert(text):
    return "marker" in text and not set(text) & set("\x1b\x9b\u202e\r")


def test_names_reach_no_kernel_and_no_file_name(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    session = open_session(odd_model().SerializeToString())
    for x in (X, np.tile(X, (2, 1))):
        session.run(None, {ODD + "x": x})
    plans = [compiled.executable.plan for _, compiled in session._runners[0].stages()]
    assert len(plans) == 2 and "marker" not in str([(plan.prelude, plan.kernels) for plan in plans])
    assert (files := list(tmp_path.rglob("*"))) and "marker" not in str(files)
    feed = {ODD + "x": X}
    profile = session.profile(feed)
    for report in (session.explain(feed), profile, json.dumps(profile.chrome_trace()), onnxcl.check(odd_model(), feed)):
        assert is_inert(str(report))


@pytest.mark.parametrize("line", ["run", "run --json", "check", "run --debug"])
@pytest.mark.parametrize("op", ["Neg", ODD], ids=["runs", "fails"])
def test_names_stay_text_in_results_warnings_and_errors(line, op, tmp_path, capsys):
    onnx.save(odd_model(make_node(op, [ODD + "y"], [ODD + "z"], ODD + "3")), path := tmp_path / "odd.onnx")
    with pytest.raises(SystemExit) as stop:
        main([*line.split(), str(path)])
    assert stop.value.code == (0 if op == "Neg" else 2) and is_inert("".join(capsys.readouterr()))


def test_an_error_that_quotes_onnxruntime_stays_text():
    with pytest.raises(onnxcl.UnsupportedError) as caught:
        onnxcl.InferenceSession(odd_model(make_node(ODD, [ODD + "y"], ["z"])), fallback="allow").run(
            None, {ODD + "x": X}
        )
    assert is_inert(str(caught.value))


def test_an_outputs_name_cannot_climb_out_of_an_archive(tmp_path):
    write_tensors(path := tmp_path / "out.npz", {"../up": X, "a\\..\\..\\up": X, "C:\\up": X, "/conv/y:0": X})
    with zipfile.ZipFile(path) as archive:
        assert archive.namelist() == ["..%2Fup.npy", "a%5C..%5C..%5Cup.npy", "C%3A%5Cup.npy", "/conv/y:0.npy"]


def holding(place, tensor):
    """A model whose output is `tensor`, which lies in that place."""
    constant, y = make_node("Constant", [], ["y"], value=tensor), make_empty_tensor_value_info("y")
    model = make_model([], {}, constants={"yes": np.array(True)})
    model.opset_import.add(domain="local", version=1)
    if place == "initializer":
        model.graph.initializer.append(tensor)
    elif place == "attribute":
        model.graph.node.append(constant)
    elif place == "subgraph":
        branch = make_graph([], "branch", [], [y], [tensor])
        model.graph.node.append(make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch))
    elif place == "sparse":
        sparse = onnx.helper.make_sparse_tensor(tensor, onnx.numpy_helper.from_array(np.arange(3)), [3])
        model.graph.node.append(make_node("Constant", [], ["y"], sparse_value=sparse))
    else:
        defaults = [onnx.helper.make_attribute("given", tensor)] * (place == "default")
        if defaults:
            constant.attribute[0].CopyFrom(onnx.AttributeProto(name="value", type="TENSOR", ref_attr_name="given"))
        model.functions.append(make_function("local", "F", [], ["y"], [constant], model.opset_import, [], defaults))
        model.graph.node.append(make_node("F", [], ["y"], domain="local"))
    return model


@pytest.mark.parametrize("place", ["initializer", "attribute", "subgraph", "sparse", "function", "default"])
def test_external_data_comes_from_the_models_folder_alone(place, tmp_path, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    for file in (tmp_path / "secret", folder / "own"):
        SECRET.tofile(file)
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "#link").symlink_to(tmp_path / "secret")
    (folder / "up").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)

    def read(*locations, as_bytes=False):
        tensor = onnx.TensorProto(name="y", dims=[3], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
        tensor.external_data.extend(onnx.StringStringEntryProto(key="location", value=x) for x in locations)
        (folder / "m.onnx").write_bytes(content := holding(place, tensor).SerializeToString())
        return open_session(content if as_bytes else folder / "m.onnx").run(None, {})

    assert_close(read("own"), [SECRET])
    outside = [
        "../secret",
        "own/../../secret",
        str(tmp_path / "secret"),
        "link",
        "#link",
        "up/secret",
        "secret",
        "",
        ".",
    ]
    for locations in (*([x] for x in outside), ["own", "../secret"], ["own\0/../../secret"], []):
        with pytest.raises(onnxcl.ModelError, match="weights"):
            read(*locations)
    with pytest.raises(onnxcl.ModelError, match="Pass the model's path"):
        read("secret", as_bytes=True)
    (folder / "own").unlink()
    (folder / "own").symlink_to(tmp_path / "secret")
    with pytest.raises(onnxcl.ModelError, match="weights"):  # although the cache knows this model
        read("own")


def test_a_saved_session_that_passes_for_a_model_runs_none_of_its_code(tmp_path, monkeypatch):
    w, x = weights(), rows(4)
    session = open_session(dense(w))
    session.run(None, {"x": x})
    session.save(saved := tmp_path / "model.onnxcl")
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delattr("onnxcl.engine.archive.Archive.load")
    for source in (saved.read_bytes(), saved.rename(tmp_path / "download.onnx")):
        with pytest.warns(UserWarning, match="native code"):
            session = open_session(source)
        assert_close(session.run(None, {"x": x}), answer(x, w))
        assert session._origin.identity is None
