"""Prints what each entry point says in a forked child, while another thread of the parent holds onnxcl's locks.

It must not import onnxruntime, which by itself can hang a forked child as that exits.
"""

import json
import os
import signal
import sys
import threading
import warnings

import numpy as np
import onnx

import onnxcl
from onnxcl.runtime.opencl import device as devices

FEED = {"x": np.ones((2, 4), np.float32)}


def main(folder):
    def new_trainer():
        return onnxcl.Trainer(model, loss="cross_entropy", optimizer=onnxcl.Adam(0.01))

    model, x, y = f"{folder}/model.onnx", np.ones((50, 4), np.float32), np.zeros(50, np.int64)
    session, trainer = onnxcl.InferenceSession(model), new_trainer()
    expected = session.run(None, FEED)[0]
    array, stream, loss = session.execute(FEED)["y"], session.stream([FEED] * 9), trainer.step(x, y)
    next(stream)
    entries = {
        "InferenceSession": lambda: onnxcl.InferenceSession(model),
        "check": lambda: onnxcl.check(model, FEED),
        "backend": lambda: onnxcl.backend.run_model(onnx.load(model), [FEED["x"]]),
        "to_device": lambda: onnxcl.to_device(x),
        "run": lambda: session.run(None, FEED),
        "run with a new shape": lambda: session.run(None, {"x": x}),
        "execute": lambda: session.execute(FEED),
        "stream": lambda: session.stream([FEED]),
        "a stream in progress": lambda: next(stream),
        "explain": lambda: session.explain(FEED),
        "profile": lambda: session.profile(FEED),
        "save": lambda: session.save(f"{folder}/model.onnxcl"),
        "numpy": array.numpy,
        "wait": array.wait,
        "reset": session.device.reset,
        "split": lambda: session.device.split(2),
        "Trainer": new_trainer,
        "step": lambda: trainer.step(x, y),
        "a loss": lambda: float(loss),
        "fit": lambda: trainer.fit(x, y, verbose=0),
        "evaluate": lambda: trainer.evaluate(x, y),
        "predict": lambda: trainer.predict(x),
        "gradients": lambda: trainer.gradients(x, y),
        "weights": trainer.weights,
        "export": trainer.export,
        "save_checkpoint": lambda: trainer.save_checkpoint(folder),
    }
    (plans,) = trainer._sync.state._plans.values()
    owners = [session.device._ledger, session._runners[0]._planner, session._latest[0].variant.executable]
    locks, turn = [devices.lock, *(owner._lock for owner in (*owners, *plans.variants.compiled))], threading.Barrier(2)

    def hold():
        for lock in locks:
            lock.acquire()
        turn.wait()
        turn.wait()
        for lock in locks:
            lock.release()

    threading.Thread(target=hold).start()
    turn.wait()
    warnings.simplefilter("ignore", DeprecationWarning)
    if not (child := os.fork()):
        signal.alarm(60)  # a child that hangs must not outlive the test
        print(json.dumps({name: outcome(entry) for name, entry in entries.items()}), flush=True)
        array.free()
        session.close()
        return 0
    turn.wait()
    status = os.waitpid(child, 0)[1]
    assert np.array_equal(session.run(None, FEED)[0], expected) and np.isfinite(float(trainer.step(x, y)))
    return os.waitstatus_to_exitcode(status)


def outcome(entry):
    try:
        entry()
    except onnxcl.DeviceError as error:
        return str(error)
    return "no error"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
