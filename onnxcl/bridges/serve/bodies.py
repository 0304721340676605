"""Receiving a request's body and sending a reply, of any size, without holding up the event loop."""

from __future__ import annotations

import asyncio
import contextlib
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
from onnxcl.bridges.serve.protocol import HEADER_LENGTH, Answer
from onnxcl.graph.dtypes import Data

T = TypeVar("T")
_LIGHT_BYTES = 2**14  # of JSON, which take too little time to be worth a thread
_WHOLE_BYTES = 2**16  # of a reply that is sent at once: what a transport buffers before it makes a sender wait
_PIECE_BYTES = 2**20
_threads: defaultdict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1, "onnxcl-serve-json"))


async def in_turn(effort: int, work: Callable[[], T]) -> T:
    """`effort` counts bytes of JSON. Work waits only for other work of a like size, within a factor of 16.

    More threads than that would only compete with the event loop for the GIL.
    """
    if effort <= _LIGHT_BYTES:
        return work()
    waiting, thread = [work], _threads[(effort // _LIGHT_BYTES).bit_length() // 4]
    try:
        return await asyncio.wrap_future(thread.submit(lambda: waiting.pop()()))
    finally:
        waiting.clear()  # the thread's queue keeps cancelled work until its turn, and would keep the body with it


async def receive_body(request: Request, most: int, claim: Callable[[int], None]) -> bytearray:
    """`claim` hears each size that the body is about to have, and may refuse it."""
    _check_size(int(request.headers.get("content-length", 0)), most)
    body = bytearray()
    async for chunk in request.stream():
        _check_size(len(body) + len(chunk), most)
        claim(len(body) + len(chunk))
        body += chunk
    return body


async def inflated(body: bytearray, encoding: str, most: int) -> bytearray:
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise HTTPException(415, f"The Content-Encoding is {encoding!r}. Use gzip, deflate or none.")
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # which takes either header, and lets go of the GIL
    with contextlib.suppress(zlib.error):
        body = await in_turn(_LIGHT_BYTES + len(body), lambda: bytearray(inflater.decompress(body, most + 1)))
        _check_size(len(body), most)
    if not inflater.eof:
        raise HTTPException(400, f"The body is not {encoding} data, or is cut short.")
    return body


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise HTTPException(413, f"The body has more than {most} bytes. Send less at once, or raise --max-body.")


def reply(answer: Answer) -> Response:
    match answer.head:
        case [bytes() as text] if answer.nbytes <= _WHOLE_BYTES:
            return Response(b"".join([text, *answer.tails]), headers=_headers(answer, len(text)))
    return _LongReply(answer)


def _headers(answer: Answer, json_length: int) -> dict[str, str]:
    if not answer.tails:
        return {"Content-Type": "application/json"}
    return {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(json_length)}


class _LongReply(Response):
    status_code = 200

    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Returns once the client has taken nearly all of it."""
        head, tails = self._answer.head, self._answer.tails
        # Long JSON goes in chunks. Where its length must come first, it is made twice rather than kept.
        is_chunked = len(head) > 1 and not tails and scope["http_version"] != "1.0"
        length = 0 if is_chunked else sum([len(piece) async for piece in _pieces(head)])
        headers = _headers(self._answer, length)
        if not is_chunked:
            headers["Content-Length"] = str(length + sum(map(len, tails)))
        self.init_headers(headers)
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        async for piece in _pieces([*head, *tails]):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


async def _pieces(parts: Iterable[bytes | memoryview | Data]) -> AsyncIterator[bytes]:
    for part in parts:
        if isinstance(part, np.ndarray):
            for start in range(0, part.size, long_json.PIECE_VALUES):
                yield await in_turn(_LIGHT_BYTES + 1, partial(long_json.dumps, part, start))
        else:
            for start in range(0, len(part), _PIECE_BYTES):
                if start:
                    await asyncio.sleep(0)  # `send` waits only for a reader that is slower than we are
                yield bytes(part[start : start + _PIECE_BYTES])
