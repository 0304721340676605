"""Uvicorn's HTTP connection, with what it lacks: limits on how long and how much a client can make the server wait."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Sized
from typing import Any

from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from onnxcl.bridges.serve.budget import SMALL_BYTES, Client

_LEAST_RATE = 500  # bytes a second, below which an upload falls behind
_HEAD_BYTES, _HEAD_LINES = 2**16, 256
_PARSED_AT_ONCE = 2**14  # bytes. One read may hold ten thousand pipelined requests
_TICK = 0.25
# The seconds that a client may lag.
IDLE_PATIENCE = 75  # longer than proxies keep a connection, so that we do not close one just as it is reused
_PATIENCE = 60
_SHORT_PATIENCE = 10  # while the server stops, or holds more than `_MANY_BYTES` for its clients
_MANY_BYTES = 2**29
_STOPPING_SECONDS = 45  # that a client may take in all after SIGTERM, however steady it is


class Connection(HttpToolsProtocol, Client):
    """The application finds it in its scope's state. `most` is how many connections the server may have."""

    def __init__(self, *arguments: Any, most: int, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.app_state = self.app_state | {"client": self}
        self.peers: set[Connection] = self.connections  # type: ignore[assignment]
        self.overtime = 0.0  # seconds that it has been waited for since SIGTERM
        self.is_idle = True
        self._most = most
        self._paced = time.monotonic()  # until when the client has kept pace
        self._unsent = self._head_bytes = 0
        self._unparsed = b""  # which waits, and reading with it, until the pipeline is empty
        self._current: RequestResponseCycle | None = None  # being answered; `cycle` is the latest to have arrived
        self._work: asyncio.Timeout | None = None

    @property
    def is_awaited(self) -> bool:
        """Whether the next move is the client's."""
        if self.transport.get_write_buffer_size() or self.cycle is None or self.cycle.response_complete:
            return True
        return self.cycle.more_body and not self.flow.read_paused

    def lag(self) -> float:
        """Seconds since the client last took some of its reply, or by which it is behind with its request."""
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if unsent != self._unsent or not self.is_awaited:
            self._paced, self._unsent = now, unsent
        return now - self._paced

    def drop(self, status: int = 408, why: str = "The request stalled, or came too slowly. Send it again.") -> None:
        """At once, since `close` would wait for the reply to be read. One who is still sending is told why."""
        if not (self.is_idle or (self._current and self._current.response_started)):
            body = json.dumps({"error": why})
            head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(STATUS_LINE[status] + f"{head}\r\n\r\n{body}".encode())
        self.transport.abort()
        self.peers.discard(self)

    @contextlib.asynccontextmanager
    async def attended(self) -> AsyncIterator[None]:
        """Cancels the block as soon as the client has gone, and raises ClientDisconnect."""
        if self.transport.is_closing():
            raise ClientDisconnect
        try:
            async with asyncio.timeout(None) as self._work:
                yield
        except TimeoutError:
            raise ClientDisconnect from None
        finally:
            self._work = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        if len(self.peers) > self._most:
            _thin_out(self.peers)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._current is not None:
            self._current.disconnected = True
        if self._work is not None:
            self._work.reschedule(0)

    def data_received(self, data: bytes) -> None:
        self._unparsed += data
        self._parse()

    def _parse(self) -> None:
        done = 0
        while done < len(self._unparsed) and not (self.pipeline or self.transport.is_closing()):
            piece = self._unparsed[done : done + _PARSED_AT_ONCE]
            done, self._head_bytes = done + len(piece), self._head_bytes + len(piece)
            super().data_received(piece)
            if self._head_bytes > _HEAD_BYTES or len(self.headers or ()) > _HEAD_LINES:
                self.drop(431, f"The headers have more than {_HEAD_BYTES} bytes or {_HEAD_LINES} lines.")
        self._unparsed = self._unparsed[done:]

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.is_idle, self._paced = False, time.monotonic()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if not self.pipeline:
            self._current = self.cycle

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_bytes, self._paced = 0, min(self._paced + len(body) / _LEAST_RATE, time.monotonic())

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._head_bytes = 0
        self.flow.resume_reading()  # or a hang-up would not be seen

    def on_response_complete(self) -> None:
        self.is_idle, self._paced = not self.pipeline, time.monotonic()
        self._current = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()
        self._parse()


class _Flow(FlowControl):
    """Reads no more while pipelined requests wait. Uvicorn would read thousands for each one that it answers."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


async def watch(connections: Collection[Connection], stopping: asyncio.Event) -> None:
    """Drops the clients that lag, for ever."""
    while True:
        await asyncio.sleep(_TICK)
        is_crowded = sum(connection.held for connection in connections) > _MANY_BYTES
        for connection in list(connections):
            patience = IDLE_PATIENCE if connection.is_idle else _PATIENCE
            if stopping.is_set() or (is_crowded and connection.held > SMALL_BYTES):
                patience = _SHORT_PATIENCE
            if stopping.is_set() and connection.is_awaited:
                connection.overtime += _TICK
            if connection.lag() > patience or connection.overtime > _STOPPING_SECONDS:
                connection.drop()


def _thin_out(connections: Collection[Connection]) -> None:
    """Drops the slowest of the most common kind, so that a flood of idle connections, say, does not end an upload."""
    kinds = defaultdict[int, list[Connection]](list)
    for connection in connections:
        if connection.is_awaited:
            kinds[connection.held.bit_length()].append(connection)
    flood = max(kinds.values(), key=len)
    flood.sort(key=Connection.lag, reverse=True)
    for connection in flood[: len(flood) // 16 + 1]:
        connection.drop(503, "The server has too many connections. Try again later.")
