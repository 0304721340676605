"""What the tests of `fit` train."""

import signal

import numpy as np
import onnx
from onnx.helper import make_node, make_tensor_value_info

import onnxcl
from tests.support import make_model


def classifier(shape=(4,), classes=3, hidden=8, dropout=0.0):
    """Two dense layers, which give logits."""
    rng, size = np.random.default_rng(0), int(np.prod([n or 1 for n in shape]))
    weights = {
        "w1": np.float32(rng.normal(0, size**-0.5, (size, hidden))),
        "b1": np.zeros(hidden, np.float32),
        "w2": np.float32(rng.normal(0, hidden**-0.5, (hidden, classes))),
        "b2": np.zeros(classes, np.float32),
    }
    nodes = [
        make_node("Flatten", ["x"], ["flat"]),
        make_node("Gemm", ["flat", "w1", "b1"], ["sum"]),
        make_node("Relu", ["sum"], ["active"]),
        make_node("Dropout", ["active", "ratio"], ["kept"]) if dropout else make_node("Identity", ["active"], ["kept"]),
        make_node("Gemm", ["kept", "w2", "b2"], ["y"]),
    ]
    model = make_model(nodes, {}, constants=weights | ({"ratio": np.float32(dropout)} if dropout else {}))
    model.graph.input.append(make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", *shape]))
    model.graph.output[0].CopyFrom(make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", classes]))
    return model


def new_trainer(optimizer=None, seed=1, frozen=(), **sizes):
    optimizer = optimizer or onnxcl.Adam(0.01)
    return onnxcl.Trainer(classifier(**sizes), loss="cross_entropy", optimizer=optimizer, seed=seed, frozen=frozen)


def points(count=50, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
    return x, x[:, :3].argmax(1)


def assert_same_weights(first, second):
    first, second = (x.weights() if isinstance(x, onnxcl.Trainer) else x for x in (first, second))
    assert len(first) == len(second)
    for a, b in zip(first.values(), second.values(), strict=True):
        assert a.tobytes() == b.tobytes()


class Interrupt(onnxcl.Callback):
    """Calls `act` at the `count`th time that `event` comes."""

    def __init__(self, event, count, act):
        self.left = count

        def listen(*arguments):
            self.left -= 1
            if not self.left:
                act()

        setattr(self, event, listen)


def press_control_c():
    signal.raise_signal(signal.SIGINT)


def fail():
    raise RuntimeError("The callback failed.")
