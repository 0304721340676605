"""A load test of `onnxcl serve`, against direct calls: `python -m onnxcl.bench.serving`.

The clients share the machine with the server, so they are one thread that writes ready-made bytes to sockets. Each has
an image of its own, which shows a reply that went to the wrong one.
"""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import typer

from onnxcl.bench.agreement import relative_error
from onnxcl.errors import DeviceError
from onnxcl.graph.dtypes import Data
from onnxcl.inference.session import InferenceSession
from onnxcl.models import load_network

_GOAL = 0.8  # of the throughput of direct calls
_TOLERANCE = 1e-4  # of the largest logit
_REPLY_TIMEOUT = 120  # seconds, after which a reply is lost
_MEMORY_SAMPLES = 12
_GROWTH = 1.05  # from the first half of the run to the second, that still counts as flat


@dataclass
class _Load:
    seconds: float = 0
    latencies: list[float] = field(default_factory=list)  # of the right replies
    wrong: int = 0
    lost: int = 0
    megabytes: list[float] = field(default_factory=list)


def measure(
    network: str = "resnet50", clients: int = 64, seconds: float = 60, max_batch: int = 8, device: str | None = None
) -> None:
    """Exits with 1 if a reply is wrong or lost, if memory grows, or below 80% of the throughput of direct calls."""
    model = load_network(network)
    session = InferenceSession(model, device=device, fallback="error")
    shape = [size if isinstance(size, int) else 224 for size in session.get_inputs()[0].shape[1:]]
    images = np.random.default_rng(0).standard_normal((clients, *shape), np.float32)
    expected = np.concatenate([session.run(None, {"image": x[None]})[0] for x in images])
    if any(_agrees(a, b) for n, a in enumerate(expected) for b in expected[:n]):
        raise SystemExit(f"{network} gives two images the same logits, so a misdirected reply would not show.")
    # A session for each size, so that each has a plan for exactly that.
    sessions = {1: session, min(max_batch, clients): InferenceSession(model, device=device, fallback="error")}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder) / "model.onnx")
        with _server(path, max_batch, clients, device) as address:
            for rows in range(1, min(max_batch, clients) + 1):  # or the server would compile during the test
                asyncio.run(_warm_up(address, images[:rows]))
            asyncio.run(_load(address, images, expected, seconds / 6))
            before = {rows: _direct(each, images[:rows], seconds / 12) for rows, each in sessions.items()}
            load = asyncio.run(_load(address, images, expected, seconds))
            after = {rows: _direct(each, images[:rows], seconds / 12) for rows, each in sessions.items()}
    served, direct = len(load.latencies) / load.seconds, max((before[rows] + after[rows]) / 2 for rows in sessions)
    print(f"{network} on {session.device.name}: {clients} clients for {load.seconds:.0f} s, --max-batch {max_batch}")
    print(f"replies: {len(load.latencies)} right, {load.wrong} wrong, {load.lost} lost")
    for rows in sessions:
        print(f"direct, batch {rows}: {before[rows]:.1f} images/s before, {after[rows]:.1f} after")
    print(f"served: {served:.1f} images/s, {served / direct:.0%} of the best direct rate")
    median, tail = 1000 * np.percentile(load.latencies or [np.nan], [50, 99])
    print(f"latency: median {median:.0f} ms, 99th percentile {tail:.0f} ms")
    print(f"resident MB over time: {' '.join(f'{x:.0f}' for x in load.megabytes) or 'not known on this system'}")
    grows = bool(load.megabytes) and max(load.megabytes) > _GROWTH * max(load.megabytes[: _MEMORY_SAMPLES // 2])
    has_failed = load.wrong or load.lost or grows or served < _GOAL * direct
    raise SystemExit(1 if has_failed else 0)


def _agrees(logits: Data, expected: Data) -> bool:
    return relative_error(logits, expected) <= _TOLERANCE


def _direct(session: InferenceSession, images: Data, seconds: float) -> float:
    session.run(None, {"image": images})
    began, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - began) < seconds or not count:
        count += len(session.run(None, {"image": images})[0])
    return count / spent


@contextlib.contextmanager
def _server(model: Path, max_batch: int, clients: int, device: str | None) -> Iterator[str]:
    options = ["--port=0", f"--max-batch={max_batch}", f"--max-queue={clients}", "--fallback=error"]
    command = [sys.executable, "-m", "onnxcl", "serve", str(model), *options]
    if device:
        command.append(f"--device={device}")
    environment = {name: value for name, value in os.environ.items() if name != "ONNXCL_TOKEN"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout is not None
            address = process.stdout.readline().strip()
            if not address:
                raise DeviceError("The server did not start.")
            yield address
        finally:
            process.terminate()


async def _warm_up(address: str, images: Data) -> None:
    reader, writer = await _connect(address)
    with contextlib.closing(writer):
        writer.write(_request(images))
        await _reply(reader)


async def _connect(address: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_connection("127.0.0.1", int(address.rpartition(":")[2]))


async def _load(address: str, images: Data, expected: Data, seconds: float) -> _Load:
    load, requests = _Load(), [_request(image[None]) for image in images]
    began = time.perf_counter()

    async def client(request: bytes, logits: Data) -> None:
        try:
            reader, writer = await _connect(address)
            with contextlib.closing(writer):
                while (sent := time.perf_counter()) < began + seconds:
                    writer.write(request)
                    reply = await asyncio.wait_for(_reply(reader), _REPLY_TIMEOUT)
                    if reply is not None and _agrees(reply, logits):
                        load.latencies.append(time.perf_counter() - sent)
                    else:
                        load.wrong += 1
        except (OSError, EOFError):
            load.lost += 1

    async def watch() -> None:
        for n in range(1, _MEMORY_SAMPLES + 1):
            await asyncio.sleep(began + seconds * n / _MEMORY_SAMPLES - time.perf_counter())
            load.megabytes += await asyncio.to_thread(_resident_megabytes, address)

    await asyncio.gather(watch(), *map(client, requests, expected))
    load.seconds = time.perf_counter() - began
    return load


def _request(images: Data) -> bytes:
    tensor = {"name": "image", "datatype": "FP32", "shape": images.shape}
    inputs = [tensor | {"parameters": {"binary_data_size": images.nbytes}}]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    return (
        f"POST /v2/models/model/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(head) + images.nbytes}\r\n"
        f"Inference-Header-Content-Length: {len(head)}\r\n\r\n{head}"
    ).encode() + images.tobytes()


async def _reply(reader: asyncio.StreamReader) -> Data | None:
    """The logits, or None for a refusal."""
    status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().splitlines()
    headers = dict(line.split(": ", 1) for line in lines)
    body = await reader.readexactly(int(headers["content-length"]))
    if status.split()[1] != "200":
        return None
    return np.frombuffer(body[int(headers["inference-header-content-length"]) :], np.float32)


def _resident_megabytes(address: str) -> list[float]:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/metrics") as response:
        found = re.findall(r"^process_resident_memory_bytes (\S+)", response.read().decode(), re.MULTILINE)
    return [float(size) / 2**20 for size in found]


if __name__ == "__main__":
    typer.run(measure)
