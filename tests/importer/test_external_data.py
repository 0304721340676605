"""Weights in a file beside the model, and models too large for protobuf to write."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_function, make_node

import onnxcl
from onnxcl.engine import fallback
from tests.support import assert_close, make_model, open_session, run_onnxruntime

WEIGHTS = np.arange(2048, dtype=np.float32)
FEED = {"x": np.ones(2048, np.float32)}


def external(model, name, shape, location, offset=0):
    tensor = model.graph.initializer.add(name=name, dims=shape, data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": location, "offset": offset, "length": 4 * np.prod(shape)}.items():
        tensor.external_data.add(key=key, value=str(value))


def with_function(model):
    """Adds "local.Plus", so that the model must be inlined."""
    model.functions.append(
        make_function("local", "Plus", "ab", "c", [make_node("Add", ["a", "b"], ["c"])], model.opset_import)
    )
    model.opset_import.add(domain="local", version=1)
    return model


def saved(folder, location):
    model = with_function(make_model([make_node("Plus", ["x", "w"], ["y"], domain="local")], FEED))
    external(model, "w", WEIGHTS.shape, location)
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_weights_are_read_from_beside_the_model(tmp_path):
    WEIGHTS.tofile(tmp_path / "weights")
    session = open_session(saved(tmp_path, "weights"))
    assert_close(session.run(None, FEED), [WEIGHTS + 1])
    assert (session.get_outputs()[0].type, session.get_outputs()[0].shape) == ("tensor(float)", [2048])


@pytest.mark.parametrize("location", ["../weights", "{absolute}", "link", "folder/weights", "missing", "short"])
def test_weights_outside_the_folder_or_incomplete_are_refused(tmp_path, location):
    WEIGHTS.tofile(tmp_path / "weights")
    path = saved(tmp_path / "model", location.format(absolute=tmp_path / "weights"))
    (path.parent / "link").symlink_to(tmp_path / "weights")
    (path.parent / "folder").symlink_to(tmp_path)
    WEIGHTS[:9].tofile(path.parent / "short")
    with pytest.raises(onnxcl.ModelError, match="weights"):
        open_session(path).run(None, FEED)


def test_a_model_in_memory_does_not_look_in_the_current_folder(tmp_path, monkeypatch):
    WEIGHTS.tofile(tmp_path / "weights")
    path = saved(tmp_path, "weights")
    monkeypatch.chdir(tmp_path)
    for model in (path.read_bytes(), onnx.load(path, load_external_data=False)):
        with pytest.raises(onnxcl.ModelError, match="Pass the model's path"):
            open_session(model)


def test_the_fallback_is_fed_the_weights_that_it_cannot_embed(monkeypatch):
    monkeypatch.setattr(fallback, "_EMBEDDED_BYTES", 100)
    model = make_model(
        [make_node("Scaler", ["w"], ["y"], domain="ai.onnx.ml", offset=[0.0], scale=[2.0])],
        {},
        constants={"w": WEIGHTS},
    )
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    assert_close(onnxcl.InferenceSession(model, fallback="allow").run(None, {}), run_onnxruntime(model, {}))


@pytest.mark.slow
def test_a_model_over_two_gigabytes_runs(tmp_path):
    count, shape, feed = 9, (2**16, 2**10), {"i": np.array([0, -1])}
    nodes = [make_node("Gather", [f"w{n}", "i"], [f"rows{n}"]) for n in range(count)]
    nodes.append(make_node("Sum", [f"rows{n}" for n in range(count)], ["sum"]))
    nodes.append(make_node("Scaler", ["sum"], ["scaled"], domain="ai.onnx.ml", offset=[0.0], scale=[2.0]))
    nodes.append(make_node("Plus", ["sum", "scaled"], ["y"], domain="local"))
    model = with_function(make_model(nodes, feed))
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    weights = np.memmap(tmp_path / "weights", np.float32, "w+", shape=(count, *shape))
    for n in range(count):
        weights[n, 0], weights[n, -1] = n, -2 * n
        external(model, f"w{n}", shape, "weights", n * weights[n].nbytes)
    weights.flush()
    assert weights.nbytes > 2**31
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    session = onnxcl.InferenceSession(tmp_path / "model.onnx", fallback="allow")
    assert session.get_outputs()[0].type == "tensor(float)"
    assert_close(session.run(None, feed), [np.repeat(np.float32([[108], [-216]]), shape[1], axis=1)])


def in_a_hubs_cache(cache, shared):
    """As huggingface_hub lays it out. The files named in `shared` lie in the store of all repositories."""
    snapshot, blobs = cache / "models--a--b/snapshots/abc/onnx", cache / "models--a--b/blobs"
    for folder in (snapshot, blobs):
        folder.mkdir(parents=True)
    WEIGHTS.tofile(snapshot / "weights")
    for number, file in enumerate([saved(snapshot, "weights"), snapshot / "weights"]):
        blob = file.rename(blobs / (digest := str(number) * 64))
        file.symlink_to(f"../../../blobs/{digest}")
        if file.name in shared:
            (cache / "blobs" / digest[:2]).mkdir(parents=True)
            blob.rename(cache / "blobs" / digest[:2] / digest)
            blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    return snapshot / "model.onnx"


@pytest.mark.parametrize("shared", [[], ["weights"], ["model.onnx"], ["model.onnx", "weights"]])
def test_a_model_in_hugging_faces_cache_opens(tmp_path, shared):
    path = in_a_hubs_cache(tmp_path, shared)
    for _ in range(2):
        assert_close(open_session(path).run(None, FEED), [WEIGHTS + 1])


@pytest.mark.parametrize("link", ["snapshots/abc/onnx/weights", f"blobs/{'1' * 64}"])
@pytest.mark.parametrize("target", ["secret", "models--a--b/secret", "blobs/se/secret"])
def test_a_folder_that_only_looks_like_that_cache_reaches_nothing_else(tmp_path, link, target):
    path = in_a_hubs_cache(tmp_path, [])
    open_session(path)
    (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
    WEIGHTS.tofile(tmp_path / target)
    (tmp_path / "models--a--b" / link).unlink()
    (tmp_path / "models--a--b" / link).symlink_to(tmp_path / target)
    with pytest.raises(onnxcl.ModelError, match="leaves the model's folder"):
        open_session(path)


def test_a_link_within_the_folder_is_followed(tmp_path):
    WEIGHTS.tofile(tmp_path / "version 2")
    (tmp_path / "weights").symlink_to("version 2")
    assert_close(open_session(saved(tmp_path, "weights")).run(None, FEED), [WEIGHTS + 1])


def test_a_linked_model_may_have_linked_weights_in_a_subfolder(tmp_path):
    for folder in ("real/parts", "links/parts"):
        (tmp_path / folder).mkdir(parents=True)
    WEIGHTS.tofile(tmp_path / "real/parts/weights")
    model = saved(tmp_path / "real", "parts/weights")
    for name in (model.name, "parts/weights"):
        (tmp_path / "links" / name).symlink_to(tmp_path / "real" / name)
    assert_close(open_session(tmp_path / "links" / model.name).run(None, FEED), [WEIGHTS + 1])
