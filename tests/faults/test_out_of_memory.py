"""A device with little memory, played by the real one behind a mock: no test may fill the machine's own."""

import re

import numpy as np
import pytest
from onnx.helper import make_node
from pyopencl._cl import _ErrorRecord

import onnxcl
from onnxcl.runtime.opencl import context as link
from onnxcl.runtime.opencl import device as devices
from onnxcl.runtime.opencl.driver import cl
from onnxcl.runtime.opencl.launches import Launches
from tests.support import assert_close, make_model, open_session
from tests.training.small_models import assert_same_weights, new_trainer, points

ROOM = 2**22
WEIGHTS = {"a": np.full((4, 256), 0.25, np.float32), "b": np.full((256, 4), 1 / 256, np.float32)}
NODES = [
    make_node("MatMul", ["x", "a"], ["h"]),
    make_node("Relu", ["h"], ["r"]),
    make_node("MatMul", ["r", "b"], ["y"]),
]
MODEL = make_model(NODES, {"x": points(1)[0]}, constants=WEIGHTS)
WAYS = {
    "run": lambda session, feed: session.run(None, feed),
    "execute": lambda session, feed: [session.execute(feed)["y"].numpy()],
    "stream": lambda session, feed: next(session.stream([feed])),
}


@pytest.fixture
def device():
    """With its own ledger, so that what other tests have left does not count."""
    return devices.Device(devices.choose_device()._handle)


@pytest.fixture(params=["when allocating", "at first use"])
def small_device(request, device, monkeypatch):
    def refuse(size, routine, code, kind):
        if device.live_bytes + size > ROOM:
            raise kind(_ErrorRecord(msg="", code=code, routine=routine))

    class Buffer(link.Counted):
        def __init__(self, context, flags, size, host):
            refuse(size, "clCreateBuffer", cl.status_code.OUT_OF_HOST_MEMORY, cl.RuntimeError)
            super().__init__(context, flags, size, host)

    def enqueue(launches, original=Launches.enqueue):
        refuse(0, "clEnqueueNDRangeKernel", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.MemoryError)
        return original(launches)

    if request.param == "when allocating":
        monkeypatch.setattr(link, "Counted", Buffer)
    else:
        monkeypatch.setattr(Launches, "enqueue", enqueue)
    return device


def answers(way, session, rows):
    x = points(rows)[0]
    assert_close(WAYS[way](session, {"x": x}), [np.maximum(x @ WEIGHTS["a"], 0) @ WEIGHTS["b"]])


def bytes_named(error):
    return [int(number.replace(",", "")) for number in re.findall(r"\d{1,3}(?:,\d{3})+", str(error.value))]


@pytest.mark.parametrize("way", WAYS)
def test_a_session_says_what_it_needed_and_then_serves_a_smaller_batch(small_device, way):
    session = open_session(MODEL, small_device)
    for rows in (100, 200):
        answers(way, session, rows)
    with pytest.raises(onnxcl.DeviceError, match=r"out of memory.*smaller batch") as error:
        answers(way, session, 8000)
    assert any(8000 * 256 * 4 <= size < 8000 * 256 * 8 for size in bytes_named(error))
    for rows in (300, 200, 100):
        answers(way, session, rows)


def test_a_first_call_that_fails_does_not_keep_its_memory(small_device):
    session = open_session(MODEL, small_device)
    with pytest.raises(onnxcl.DeviceError, match="out of memory"):
        answers("run", session, 8000)
    answers("run", session, 200)


def test_tensors_that_fit_only_one_by_one_are_refused_before_the_driver_is_asked(device):
    device.memory, session = ROOM, open_session(MODEL, device)
    for rows in (100, 200, 4000):  # the last fits only without headroom
        answers("run", session, rows)
    with pytest.raises(onnxcl.DeviceError, match="need 8,192,000 bytes"):
        answers("run", session, 8000)
    answers("run", session, 200)


def test_a_step_that_fails_changes_nothing_and_training_goes_on(small_device, monkeypatch):
    unharmed = new_trainer(hidden=256)
    for _ in range(3):
        unharmed.step(*points())
    expected = unharmed.weights()
    monkeypatch.setattr("onnxcl.training.trainer.choose_device", lambda choice: small_device)
    trainer = new_trainer(hidden=256)
    trainer.step(*points())
    with pytest.raises(onnxcl.DeviceError, match="out of memory") as error:
        trainer.step(*points(8000))
    assert max(bytes_named(error)) > ROOM
    for _ in range(2):
        trainer.step(*points())
    assert trainer.steps == 3
    assert_same_weights(trainer, expected)
