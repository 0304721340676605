"""Receiving a request's body and sending a reply, of any size, without holding up the event loop."""

import asyncio
import contextlib
import math
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from onnxcl.bridges.serve import long_json
from onnxcl.bridges.serve.protocol import HEADER_LENGTH, InferResponse
from onnxcl.graph.dtypes import Data

T = TypeVar("T")
_INLINE_COST = 2**14  # bytes of JSON that take too little time to be worth a thread
_WHOLE_REPLY_BYTES = 2**16  # are sent at once: a transport buffers as much before it makes a sender wait
_PIECE_BYTES = 2**20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS  # zlib's setting for taking either header
_threads: defaultdict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1, "onnxcl-serve-json"))


async def offload(cost: int, work: Callable[..., T], *arguments: object) -> T:
    """Does the work on a thread, unless it is small. `cost` counts bytes of JSON.

    Costs within a factor of 16 share a thread, so that small work never waits for large. More threads than that would
    only compete with the event loop for the GIL.
    """
    if cost <= _INLINE_COST:
        return work(*arguments)
    size_class = int(math.log2(2 * cost / _INLINE_COST)) // 4
    queued = [partial(work, *arguments)]
    try:
        return await asyncio.wrap_future(_threads[size_class].submit(lambda: queued.pop()()))
    finally:
        queued.clear()  # the thread's queue keeps cancelled work until it is reached, and would keep the body with it


async def receive_body(request: Request, max_bytes: int, claim: Callable[[int], None]) -> bytearray:
    """`claim` is told each size that the body is about to have, and raises to refuse it."""
    _check_size(int(request.headers.get("content-length", 0)), max_bytes)
    body = bytearray()
    async for chunk in request.stream():
        _check_size(len(body) + len(chunk), max_bytes)
        claim(len(body) + len(chunk))
        body += chunk
    return body


async def decompress(body: bytearray, encoding: str, max_bytes: int) -> bytearray:
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise HTTPException(415, f"The Content-Encoding is {encoding!r}. Use gzip, deflate or none.")
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    with contextlib.suppress(zlib.error):  # always on a thread, since a short body may unpack into a long one
        body = await offload(_INLINE_COST + len(body), lambda: bytearray(inflater.decompress(body, max_bytes + 1)))
        _check_size(len(body), max_bytes)
    if not inflater.eof:
        raise HTTPException(400, f"The body is not {encoding} data, or is cut short.")
    return body


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise HTTPException(413, f"The body has more than {max_bytes} bytes. Send less at once, or raise --max-body.")


def http_response(results: InferResponse) -> Response:
    match results.json_parts:
        case [bytes() as text] if results.nbytes <= _WHOLE_REPLY_BYTES:
            return Response(b"".join([text, *results.binary_parts]), headers=_headers(results, len(text)))
    return _StreamedResponse(results)


def _headers(results: InferResponse, json_length: int) -> dict[str, str]:
    if not results.binary_parts:
        return {"Content-Type": "application/json"}
    return {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(json_length)}


class _StreamedResponse(Response):
    status_code = 200

    def __init__(self, results: InferResponse) -> None:
        self._results = results

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the reply piece by piece, and returns once the client has taken nearly all of it."""
        json_parts, binary_parts = self._results.json_parts, self._results.binary_parts
        if len(json_parts) > 1 and not binary_parts and scope["http_version"] != "1.0":
            headers = {"Content-Type": "application/json"}  # without a length, so it goes in chunks
        else:  # the length must come first, so long JSON is made twice rather than kept
            json_length = sum([len(piece) async for piece in _pieces(json_parts)])
            headers = _headers(self._results, json_length)
            headers["Content-Length"] = str(json_length + sum(map(len, binary_parts)))
        self.init_headers(headers)
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        async for piece in _pieces([*json_parts, *binary_parts]):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


async def _pieces(parts: Iterable[bytes | memoryview | Data]) -> AsyncIterator[bytes]:
    for part in parts:
        if isinstance(part, np.ndarray):
            for start in range(0, part.size, long_json.PIECE_VALUES):
                yield await offload(_INLINE_COST + 1, long_json.dump_piece, part, start)
        else:
            for start in range(0, len(part), _PIECE_BYTES):
                if start:
                    await asyncio.sleep(0)  # `send` waits only for a reader that is slower than we are
                yield bytes(part[start : start + _PIECE_BYTES])
