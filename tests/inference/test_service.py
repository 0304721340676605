import gc
import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from typer.testing import CliRunner

import onnxcl
from onnxcl.cli import app
from onnxcl.runtime.opencl.device import choose_device
from tests.inference.services import answer, dense, rows, weights
from tests.support import assert_close, make_model, open_session, run_onnxruntime

W = weights()
MODEL = dense(W)
PAGE = (Path(__file__).parents[2] / "docs/production.md").read_text(encoding="utf-8")


@pytest.fixture
def parts():
    return choose_device("pocl").split(2)


@pytest.mark.parametrize("device", [None, "pocl"])
@pytest.mark.parametrize("depth", [1, 3])
def test_a_stream_copies_each_feed_and_keeps_the_order(device, depth):
    def feeds():
        reused = np.empty((40, 16), np.float32)
        for size in sizes:
            reused[:size] = rows(size)
            yield {"x": reused[:size]}
            reused[:] = np.nan

    sizes = [30, 2, 31, 32, 33, 3, 40, 34, 35]
    for size, results in zip(sizes, list(open_session(MODEL, device).stream(feeds(), depth)), strict=True):
        assert_close(results, answer(rows(size), W))


def test_a_stream_reads_no_further_ahead_than_its_depth():
    taken = count()
    stream = open_session(MODEL).stream(({"x": rows(30)} for _ in taken), depth=3)
    assert len(list(islice(stream, 5))) == 5
    assert next(taken) == 7


@pytest.mark.parametrize(("bad", "cause"), [(np.full(99, 16), "out of range"), (np.zeros(99), "type")])
def test_a_stream_fails_in_turn(bad, cause):
    good = np.arange(99) % 16
    session = open_session(make_model([make_node("Gather", ["w", "x"], ["y"])], {"x": good}, constants={"w": W}))
    stream = session.stream([{"x": x} for x in (good, good, bad, good)], depth=4)
    assert_close([*next(stream), *next(stream)], [W[good]] * 2)
    with pytest.raises(onnxcl.InputError, match=cause):
        next(stream)


@pytest.mark.parametrize(("feeds", "depth"), [([], 0), ([], 1.5), ({"x": W}, 2), (None, 2)])
def test_a_streams_arguments_are_checked_at_once(feeds, depth):
    with pytest.raises(onnxcl.InputError):
        open_session(MODEL).stream(feeds, depth)


def test_replicas_give_one_devices_results(parts):
    session = open_session(MODEL, parts)
    for size in (8, 7, 1, 0):
        assert_close(session.run(None, {"x": rows(size)}), answer(rows(size), W))
    assert all(part.live_bytes >= W.nbytes for part in parts)
    result = session.execute({"x": onnxcl.to_device(rows(8), parts[1])})["y"]
    assert result.device is parts[0]
    assert_close([result.numpy(), *next(session.stream([{"x": rows(8)}]))], answer(rows(8), W) * 2)


@pytest.mark.parametrize(
    ("node", "other", "cause"),
    [
        (make_node("Shape", ["x"], ["y"]), 4, "'y' has no open size"),
        (make_node("Add", ["x", "z"], ["y"]), 1, "4 in 'x', 1 in 'z'"),
    ],
)
def test_replicas_refuse_what_has_no_batch(parts, node, other, cause):
    feed = {"x": rows(4), "z": rows(other)}
    with pytest.raises(onnxcl.InputError, match=cause):
        open_session(make_model([node], feed), parts).run(None, feed)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (make_node("Softmax", ["x"], ["y"], axis=0), "Softmax node 'y' mixes the rows"),
        (make_node("Concat", ["x", "x"], ["y"], axis=0), "a row for each row"),
    ],
)
def test_replicas_do_not_split_rows_that_belong_together(parts, node, cause):
    model = make_model([node], feed := {"x": rows(4)})
    with pytest.warns(UserWarning, match=cause):
        assert_close(open_session(model, parts).run(None, feed), run_onnxruntime(model, feed))


def test_bad_lists_and_splits_are_refused(parts):
    for attempt in (lambda: open_session(MODEL, []), lambda: onnxcl.to_device(W, parts)):
        with pytest.raises(onnxcl.InputError, match="list"):
            attempt()
    with pytest.raises(onnxcl.InputError, match="splits into"):
        choose_device("pocl").split(10**6)


@pytest.mark.parametrize("is_split", [False, True])
def test_sixteen_threads_share_a_session(is_split, parts):
    session = open_session(MODEL, parts if is_split else None)

    def work(number):
        for turn in range(30):
            feed = {"x": rows(4 + number // 2 + turn % 2) * (number + 1)}
            if turn % 3 == 0:
                results = [session.execute(feed)["y"].numpy()]
            else:
                results = session.run(None, feed) if turn % 3 == 1 else list(session.stream([feed] * 2))[1]
            assert_close(results, answer(feed["x"], W))

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))


def test_an_array_passes_to_another_devices_session(parts):
    middle = open_session(MODEL, parts[0]).execute({"x": rows(4)})["y"]
    assert_close(open_session(MODEL).run(None, {"x": middle}), answer(answer(rows(4), W)[0], W))


def test_a_device_counts_its_live_and_peak_bytes(parts):
    (device := parts[0]).reset()
    gc.collect()
    a, b = (onnxcl.to_device(np.zeros(size, np.uint8), device) for size in (1000, 500))
    a.free()
    assert (device.live_bytes, device.peak_bytes) == (500, 1500)
    del b
    with open_session(MODEL, device) as session:
        result = session.execute({"x": rows(4)})["y"]
        assert device.live_bytes >= W.nbytes + 4 * 16 * 4
        with pytest.raises(onnxcl.InputError, match="freed"):
            session.run(None, {"x": a})
    assert device.live_bytes == 4 * 16 * 4
    result.free()
    assert device.live_bytes == 0


def test_a_reset_releases_everything_and_old_objects_fail(parts):
    device, x = parts[0], rows(4)
    session, unused, bystander = (open_session(MODEL, home) for home in (device, device, parts[1]))
    session.run(None, {"x": x})
    array = session.execute({"x": x})["y"]
    trainer = onnxcl.Trainer(MODEL, loss="squared_error", optimizer=onnxcl.SGD(0.01), device=device)
    float(trainer.step(x, x))
    device.reset()
    assert (device.live_bytes, device.peak_bytes) == (0, 0)
    fresh = open_session(MODEL, device)
    for attempt in (
        array.numpy,
        array.wait,
        lambda: fresh.run(None, {"x": array}),
        lambda: session.run(None, {"x": x}),
        lambda: session.execute({"x": x}),
        lambda: unused.run(None, {"x": x}),
        lambda: trainer.step(x, x),
        trainer.weights,
    ):
        with pytest.raises(onnxcl.DeviceError, match="was reset"):
            attempt()
    assert_close([*fresh.run(None, {"x": x}), *bystander.run(None, {"x": x})], answer(x, W) * 2)


def test_the_pages_examples_run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(MODEL, "model.onnx")
    for line in re.findall(r"^onnxcl (\w+.*)", "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)), re.MULTILINE):
        assert CliRunner().invoke(app, shlex.split(line), catch_exceptions=False).exit_code == 0
    assert json.loads(CliRunner().invoke(app, ["cache", "--json"]).stdout)["bytes"] == 0
    compiled = onnxcl.InferenceSession("model.onnxcl", shapes={"x": (8, 16)})
    assert compiled.stats().kernels_built == 0
    scope = {"x": rows(8)}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, scope)
    assert_close([scope["y"]], answer(rows(8), W))
