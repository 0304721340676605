"""`onnxcl serve` as a process, and plain HTTP to ask it with."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from tests.windows.console import OWN_CONSOLE, press_control_c

TOKEN = {"Authorization": "Bearer sesame"}


class Server:
    def __init__(self, process):
        self.process, self.address = process, process.stdout.readline().strip().removeprefix("http://")
        assert re.fullmatch(r"127\.0\.0\.1:\d+", self.address)

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection(self.address, timeout=60))

    def stop(self):
        """With SIGTERM, or with Ctrl-C where there is no such signal."""
        if sys.platform == "win32":
            press_control_c(self.process)
        else:
            self.process.terminate()

    def has_closed(self):
        with contextlib.suppress(ConnectionError):
            return not self.ask("/v2/health/live")
        return True

    def ask(self, path, body=None, headers=TOKEN):
        with self.connect() as connection:
            body = json.dumps(body) if isinstance(body, dict | list) else body
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read() if path == "/metrics" else json.load(response)

    def infer(self, model, **feed):
        status, reply = self.ask(f"/v2/models/{model}/infer", {"inputs": [tensor(*item) for item in feed.items()]})
        return (status, reply["error"]) if "error" in reply else first_output(reply)

    def together(self, model, arrays):
        with ThreadPoolExecutor(len(arrays)) as pool:
            return list(pool.map(lambda x: self.infer(model, x=x), arrays))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        return sum(x.value for family in families for x in family.samples if (x.name, x.labels) == (name, labels))


def tensor(name, x):
    return {"name": name, "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape, "data": x.ravel().tolist()}


def first_output(reply):
    return np.array(reply["outputs"][0]["data"], np.float32).reshape(reply["outputs"][0]["shape"])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(folder, models, *arguments, token=None, prelude=""):
    """`prelude` is Python for the server to run first."""
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    command = [sys.executable, "-c", f"{prelude}\nfrom onnxcl.cli import main; main()", "serve", *arguments, "--port=0"]
    environment = {k: v for k, v in (os.environ | {"ONNXCL_TOKEN": token}).items() if v is not None}
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, creationflags=OWN_CONSOLE
    ) as process:
        try:
            yield Server(process)
        finally:
            process.kill()
