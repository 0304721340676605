"""Mutated requests, handed to the server's application without a socket."""

import asyncio
import gzip
import json
from contextlib import nullcontext
from functools import cache
from random import Random
from unittest.mock import Mock

import numpy as np
from onnx.helper import make_node

import onnxcl
from onnxcl.bridges.serve.app import Limits, Service
from onnxcl.bridges.serve.protocol import HEADER_LENGTH
from tests.support import make_model
from tests.trust.mutants import damaged, edited

TABLE = np.arange(20, dtype=np.float32).reshape(10, 2)
FEED = {"i": np.array([1, 7]), "scale": np.float32([[2, 3]]), "text": np.array(["naïve"], object)}
REQUEST = {
    "id": "one",
    "parameters": {"binary_data_output": False},
    "inputs": [
        {"name": "i", "datatype": "INT64", "shape": [2], "data": [1, 7]},
        {"name": "scale", "datatype": "FP32", "shape": [1, 2], "data": [[2, 3]]},
        {"name": "text", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 6}},
    ],
    "outputs": [{"name": "y"}, {"name": "echo", "parameters": {"binary_data": True}}],
}


@cache
def _application():
    nodes = [make_node("Gather", ["table", "i"], ["rows"]), make_node("Mul", ["rows", "scale"], ["y"])]
    model = make_model([*nodes, make_node("Identity", ["text"], ["echo"])], FEED, ["y", "echo"], {"table": TABLE})
    return Service({"m": onnxcl.InferenceSession(model)}, Limits(2**20, 4, {"m": 4}), "sesame").app


def _post(parts):
    sent, path = [], parts["path"].decode(errors="replace")
    headers = [(name.lower().encode(), x) for name, x in parts.items() if name not in ("path", "body")]

    async def receive():
        return {"type": "http.request", "body": parts["body"]}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "headers": headers, "query_string": b""}
    scope["state"] = {"client": Mock(held_bytes=0, cancel_on_disconnect=nullcontext)}
    asyncio.run(_application()(scope, receive, send))
    length = dict(sent[0]["headers"]).get(HEADER_LENGTH.lower().encode())
    return sent[0]["status"], json.loads(sent[1]["body"][: length and int(length)] or "{}")


def _parts(request):
    text = json.dumps(request).encode()
    return {
        "path": b"/v2/models/m/versions/1/infer",
        "Authorization": b"Bearer sesame",
        HEADER_LENGTH: str(len(text)).encode(),
        "Content-Encoding": b"identity",
        "body": text + b"\2\0\0\0hi",
    }


def ask(number):
    random = Random(number)
    parts = _parts(edited(REQUEST, random) if number % 2 else REQUEST)
    if random.random() < 0.2:
        parts |= {"Content-Encoding": b"gzip", "body": gzip.compress(parts["body"], mtime=0)}
    if not number % 2:
        name = random.choice(("body", random.choice(list(parts))))
        parts[name] = damaged(parts[name], random)
    status, reply = _post(parts)
    assert status < 500 and (status < 400 or reply["error"]), (status, reply)
    if number % 50 == 0:  # the server must be none the worse
        assert _post(_parts(REQUEST))[1]["outputs"][0]["data"] == [4, 9, 28, 45]
    return f"status {status}", ""
