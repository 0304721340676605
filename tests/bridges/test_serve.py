"""`onnxcl serve` as a process, asked by tritonclient and by plain HTTP."""

import contextlib
import gzip
import json
import re
import shlex
import socket
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from onnx.helper import make_node
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import onnxcl
from onnxcl.cli import main
from tests.bridges.served import TOKEN, first_output, serving, tensor, wait_until
from tests.support import assert_close, make_model, run_onnxruntime
from tests.training.small_models import classifier, points

PAGE = (Path(__file__).parents[2] / "docs/serving.md").read_text(encoding="utf-8")
HEADER_LENGTH = "Inference-Header-Content-Length"
TABLE = np.arange(20, dtype=np.float32).reshape(10, 2)
NUMBERS = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "f2", "f4", "f8"]
EVERY_TYPE = {f"x{n}": np.array([[0, 1], [100, 7]]).astype(dtype) for n, dtype in enumerate(NUMBERS)} | {
    "large": np.array([2**64 - 1], np.uint64),
    "empty": np.zeros((0, 3), np.float64),  # tritonclient reads any empty binary tensor as this type
    "scalar": np.array(2.5, np.float32),
    "text": np.array(["", "naïve"], object),
}
ROWS = {"x": np.ones((1, 2), np.float32)}
MODELS = {
    "classifier": classifier(),
    "lookup": make_model(
        [make_node("Gather", ["table", "x"], ["y"])], {"x": np.ones(1, np.int64)}, ["y"], {"table": TABLE}
    ),
    "echo": make_model(
        [make_node("Identity", [name], [f"{name}_out"]) for name in EVERY_TYPE],
        EVERY_TYPE,
        [f"{name}_out" for name in EVERY_TYPE],
    ),
    "negate": make_model([make_node("Neg", ["x"], ["y"])], ROWS),
    "flatten": make_model([make_node("Reshape", ["x", "to"], ["y"])], ROWS, constants={"to": np.array([-1])}),
    "coupled": make_model([make_node("Softmax", ["x"], ["y"], axis=0)], ROWS),
    "add": make_model([make_node("Add", ["x", "z"], ["y"])], ROWS | {"z": ROWS["x"]}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Three of its models wait for four rows, far longer than these take to come."""
    batched = [f"--max-batch={name}=4" for name in ("lookup", "negate", "flatten")]
    options = [*batched, "--max-wait=30000", "--max-body=1", "--fallback=allow"]
    folder = tmp_path_factory.mktemp("models")
    onnxcl.InferenceSession(classifier(), fallback="error", shapes={"x": (2, 4)}).save(folder / "saved.onnxcl")
    files = [*(f"{name}.onnx" for name in MODELS), "saved.onnxcl"]
    with serving(folder, MODELS, *files, *options, token="sesame") as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def test_the_examples_give_onnxruntimes_scores(tmp_path):
    command, program, request = (re.search(rf"```{kind}\n(.*?)```", PAGE, re.S)[1] for kind in ("sh", "python", "json"))
    with serving(tmp_path, MODELS, *shlex.split(command)[2:]) as server:
        assert "127.0.0.1:8000" in program
        exec(program.replace("127.0.0.1:8000", server.address), names := {})
        _, reply = server.ask("/v2/models/classifier/infer", request, {})
    assert_close([names["scores"], first_output(reply)], 2 * run_onnxruntime(classifier(), {"x": names["x"]}))


def test_tritonclient_reads_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("classifier", "1", TOKEN)
    assert not client.is_model_ready("classifier", "2", TOKEN) and not client.is_model_ready("absent", headers=TOKEN)
    assert client.get_server_metadata(TOKEN)["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata("classifier", headers=TOKEN)
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    assert metadata["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1, 3]}]
    with pytest.raises(InferenceServerException, match="no model 'absent'"):
        client.get_model_metadata("absent", headers=TOKEN)


@pytest.mark.parametrize(("pattern", "compression"), [((True,), None), ((False,), "gzip"), ((True, False), "deflate")])
def test_every_datatype_comes_back_unchanged(client, pattern, compression):
    binary = dict(zip(EVERY_TYPE, pattern * len(EVERY_TYPE), strict=False))
    inputs = [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary[name])
        for name, x in EVERY_TYPE.items()
    ]
    outputs = [triton.InferRequestedOutput(f"{name}_out", binary[name]) for name in reversed(EVERY_TYPE)]
    options = {"request_id": "7", "headers": dict(TOKEN), "request_compression_algorithm": compression}
    result = client.infer("echo", inputs, outputs=outputs, **options)
    assert result.get_response()["id"] == "7"
    for name, x in EVERY_TYPE.items():
        expected = np.array([text.encode() for text in x], object) if name == "text" and binary[name] else x
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), expected, strict=True)


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer sesam", "Basic sesame", "Bearer s\xe9same"])
def test_only_health_is_open_without_the_token(server, header):
    headers = {"Authorization": header}
    assert server.ask("/v2/health/ready", None, headers)[0] == 200
    for path, body in (("/v2", None), ("/metrics", None), ("/v2/models/absent", None), ("/v2/models/add/infer", {})):
        assert server.ask(path, body, headers)[0] == 401


GOOD = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}
BINARY = GOOD | {"data": None, "parameters": {"binary_data_size": 16}}


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("classifier", "{", "not valid JSON"),
        pytest.param("classifier", "[" * 100_000, "not valid JSON", id="deep"),
        ("classifier", b"\xff\xfe\xfd", "not valid JSON"),
        ("classifier", [], "must be a JSON object"),
        ("classifier", {}, "has no 'inputs'"),
        ("classifier", {"inputs": []}, "No value was given for the input 'x'"),
        ("classifier", {"inputs": [3]}, "must be a JSON object"),
        ("classifier", {"inputs": [GOOD, GOOD]}, "given twice"),
        ("classifier", {"inputs": [GOOD], "outputs": [{"name": "z"}]}, "no output 'z'"),
        ("classifier", {"inputs": [GOOD], "outputs": [{"name": "y", "parameters": {"classification": 2}}]}, "lacks"),
        ("classifier", {"inputs": [GOOD | {"name": "\ud800"}]}, "no input"),
        ("classifier", {"inputs": [GOOD | {"datatype": "FP64"}]}, "wants FP32"),
        ("classifier", {"inputs": [GOOD | {"shape": [-1, 4]}]}, "needs a shape"),
        ("classifier", {"inputs": [GOOD | {"shape": [2, 4]}]}, "has 4 values"),
        ("classifier", {"inputs": [GOOD | {"shape": [2, 2]}]}, "wants (n, 4)"),
        ("classifier", {"inputs": [GOOD | {"data": [[1, 2], [3, 4]]}]}, "neither flat nor nested"),
        ("classifier", {"inputs": [GOOD | {"data": [1, 2, 3, None]}]}, "holds None"),
        ("classifier", {"inputs": [GOOD | {"data": [1, 2, 3, "4"]}]}, "holds '4'"),
        ("classifier", {"inputs": [GOOD | {"data": [1, 2, 3, 1e60]}]}, "outside the range"),
        ("classifier", {"inputs": [BINARY]}, "0 bytes are left"),
        ("lookup", {"inputs": [GOOD | {"datatype": "INT64", "shape": [1], "data": [1.5]}]}, "no INT64"),
        ("lookup", {"inputs": [GOOD | {"datatype": "INT64", "shape": [1], "data": [2**63]}]}, "outside the range"),
        ("add", {"inputs": [GOOD, GOOD | {"name": "z", "shape": [2, 2]}]}, "Add"),
    ],
)
def test_a_malformed_request_is_told_its_fault(server, model, body, message):
    status, reply = server.ask(f"/v2/models/{model}/infer", body)
    assert status == 400 and message in reply["error"]


@pytest.mark.parametrize(
    ("size", "sent", "length", "message"),
    [(16, 20, None, "4 bytes follow"), (12, 12, None, "takes 16"), (16, 16, "x", "body has"), (16, 16, "999", "has")],
)
def test_binary_data_must_have_its_declared_size(server, size, sent, length, message):
    head = json.dumps({"inputs": [BINARY | {"parameters": {"binary_data_size": size}}]}).encode()
    headers = TOKEN | {HEADER_LENGTH: length or len(head)}
    status, reply = server.ask("/v2/models/classifier/infer", head + bytes(sent), headers)
    assert status == 400 and message in reply["error"]


def test_a_raw_binary_request_is_the_only_inputs_bytes_and_is_answered_in_binary(server):
    x, _ = points(2)
    with server.connect() as connection:
        connection.request("POST", "/v2/models/classifier/infer", x.tobytes(), TOKEN | {HEADER_LENGTH: 0})
        response = connection.getresponse()
        result = triton.InferResult.from_response_body(
            response.read(), header_length=int(response.headers[HEADER_LENGTH])
        )
    assert result.get_output("y")["parameters"] == {"binary_data_size": 24}
    assert_close([result.as_numpy("y")], run_onnxruntime(classifier(), {"x": x}))


def test_a_saved_session_is_served(server):
    x, _ = points(2)
    assert_close([server.infer("saved", x=x)], run_onnxruntime(classifier(), {"x": x}))


def test_nested_data_is_read_row_by_row(server):
    x, _ = points(2)
    _, reply = server.ask("/v2/models/classifier/infer", {"inputs": [tensor("x", x) | {"data": x.tolist()}]})
    assert_close([first_output(reply)], run_onnxruntime(classifier(), {"x": x}))


def test_a_large_body_is_refused_however_it_comes(server):
    path, large, zipped = "/v2/models/classifier/infer", bytes(2**20 + 1), TOKEN | {"Content-Encoding": "gzip"}
    assert server.ask(path, large)[0] == server.ask(path, iter([large]))[0] == 413
    assert server.ask(path, gzip.compress(large), zipped)[0] == 413
    assert server.ask(path, gzip.compress(b"{}")[:-3], zipped)[0] == 400
    assert server.metric("onnxcl_requests_total", model="classifier", status="413") == 3
    assert server.metric("onnxcl_pending_requests", model="classifier") == 0


def test_requests_of_like_shapes_share_a_call_and_get_their_own_rows(server):
    rng = np.random.default_rng(0)
    arrays = [rng.random(shape, np.float32) for shape in [(1, 2), (3, 5), (2, 2), (1, 5), (1, 2), (9, 2)]]
    assert_close(server.together("negate", arrays), [-x for x in arrays], 0)
    assert [server.metric(f"onnxcl_batch_requests_{x}", model="negate") for x in ("count", "sum")] == [3, 6]


def test_a_bad_index_fails_its_request_alone(server):
    *good, (status, message) = server.together("lookup", [np.array([n]) for n in (3, 9, 0, 10)])
    assert status == 400 and "out of range" in message
    assert_close(good, [TABLE[[n]] for n in (3, 9, 0)], 0)


def test_an_output_without_the_batchs_rows_is_not_shared_out(server):
    arrays = [np.full((2, 3), n, np.float32) for n in range(2)]
    assert_close(server.together("flatten", arrays), [x.ravel() for x in arrays], 0)


def test_requests_are_not_batched_unless_that_was_asked_for(server):
    assert_close(server.together("coupled", [ROWS["x"]] * 8), [ROWS["x"]] * 8)


def test_a_full_queue_refuses_and_sigterm_answers_what_was_accepted(tmp_path):
    path, x = "/v2/models/negate/infer", TABLE[:2]
    single, pair = (json.dumps({"inputs": [tensor("x", rows)]}).encode() for rows in (x[:1], x))
    options = ["--max-queue=2", "--max-batch=3", "--max-wait=60000"]
    with serving(tmp_path, MODELS, "negate.onnx", *options) as server, contextlib.ExitStack() as stack:
        slow, queued, leaving = (stack.enter_context(server.connect()) for _ in range(3))
        slow.request("POST", path, pair[:5], {"Content-Length": len(pair)})
        wait_until(lambda: server.metric("onnxcl_held_bytes", model="negate") == 5)
        queued.request("POST", path, single)
        leaving.request("POST", path, single)
        wait_until(lambda: server.metric("onnxcl_pending_requests", model="negate") == 2)
        assert server.infer("negate", x=ROWS["x"])[0] == 503
        leaving.close()
        wait_until(lambda: server.metric("onnxcl_requests_total", model="negate", status="499") == 1)
        server.stop()
        wait_until(server.has_closed)
        slow.send(pair[5:])
        assert_close([first_output(json.load(each.getresponse())) for each in (queued, slow)], [-x[:1], -x], 0)
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a/m.onnx", "b/m.keras"], "both be served as 'm'"),
        (["m.onnx", "--max-batch=0"], "number of rows"),
        (["m.onnx", "--max-batch=other=4"], "the models are: m"),
        (["m.onnx", "--token="], "not empty"),
        (["m.onnx"], "Choose another --host or --port"),
    ],
)
def test_a_bad_command_line_fails_before_any_model_is_loaded(capsys, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as ended:
        main(["serve", *arguments, f"--port={taken.getsockname()[1]}"])
    assert ended.value.code == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_a_keras_file_is_converted_and_served(tmp_path):
    import keras

    model, (x, _) = keras.Sequential([keras.Input((4,), name="x"), keras.layers.Dense(3, "tanh")]), points(3)
    model.save(tmp_path / "dense.keras")
    with serving(tmp_path, MODELS, "dense.keras", "--fallback=error") as server:
        assert_close([server.infer("dense", x=x)], [model(x).numpy()])
