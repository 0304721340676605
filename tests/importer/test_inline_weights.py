"""A file that is parsed around its weights gives the model that protobuf's own parser does."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.importer.model import external_bytes, load_external, read_proto
from tests.support import assert_close, make_model

RANDOM = np.random.default_rng(0)
FEED = {"x": RANDOM.standard_normal((2, 40), np.float32)}
WEIGHTS = {
    "w": RANDOM.standard_normal((40, 600), np.float32),
    "few": RANDOM.standard_normal(600),  # in many bytes
    "b": np.float32(3),
}


def model():
    nodes = [make_node("MatMul", ["x", "w"], ["p"]), make_node("Add", ["p", "b"], ["y"])]
    result = make_model(nodes, FEED, constants=WEIGHTS)
    result.graph.initializer[0].doc_string = "follows the data"
    return result


def nested(*numbers, content):
    for number in reversed(numbers):
        length, digits = len(content), []
        while not digits or length:
            length, low = divmod(length, 128)
            digits.append(low | (128 if length else 0))
        content = bytes([number * 8 + 2, *digits]) + content
    return content


TWICE = onnx.TensorProto(name="twice", data_type=1, dims=[2000], raw_data=bytes(8000)).SerializeToString()


@pytest.mark.parametrize(
    "ending",
    [
        b"",
        bytes([0xF9, 0x07, *bytes(8), 0xFD, 0x07, *bytes(4), 0xFB, 0x07, 0xFC, 0x07]),  # unknown fields, one a group
        nested(7, 5, content=TWICE + nested(9, content=b"\1" * 8000)),  # a second part of the graph; the last data wins
    ],
    ids=["plain", "unknown", "repeated"],
)
def test_the_model_is_the_same(ending, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model().SerializeToString() + ending)
    proto = read_proto(path, leaves_weights=True)
    assert proto.ByteSize() < 6000 and external_bytes(proto.graph.initializer[0], path) == WEIGHTS["w"].tobytes()
    for tensor in (x for x in proto.graph.initializer if x.external_data):
        load_external(tensor, path)
    assert proto == onnx.load(path)


@pytest.mark.parametrize("length", [1, 70, 50_000, -20])
def test_a_file_that_is_cut_short_is_refused(length, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model().SerializeToString()[:length])
    with pytest.raises(onnxcl.ModelError, match="not an ONNX model"):
        onnxcl.InferenceSession(path)


def test_a_session_has_the_weights_also_without_a_cache(tmp_path, monkeypatch):
    onnx.save(model(), path := tmp_path / "model.onnx")
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(path))
    assert_close(onnxcl.InferenceSession(path).run(None, FEED), [FEED["x"] @ WEIGHTS["w"] + 3])


@pytest.mark.parametrize("span", ["x", "0 96000", f"0 {10**14}"])
def test_a_file_cannot_say_itself_where_in_it_the_weights_lie(span, tmp_path):
    onnx.save(model(), path := tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    forged = onnx.load(path, load_external_data=False)
    forged.graph.initializer[0].external_data.add(key="\0inline", value=span)
    path.write_bytes(forged.SerializeToString())
    with pytest.raises(onnxcl.ModelError, match="not an ONNX model"):
        onnxcl.InferenceSession(path)
