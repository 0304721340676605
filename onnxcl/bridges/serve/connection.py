"""Uvicorn's HTTP connection, with what it lacks: limits on how long and how much a client can make the server wait."""

import asyncio
import contextlib
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Sized
from typing import Any, cast

from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

SMALL_BYTES = 2**20  # a client that holds no more is spared when large ones take the memory
_MIN_UPLOAD_RATE = 500  # bytes a second, below which an upload falls behind
_MAX_HEADER_BYTES, _MAX_HEADER_LINES = 2**16, 256
_PARSED_AT_ONCE = 2**14  # bytes. One read may hold ten thousand pipelined requests
_CHECK_SECONDS = 0.25  # between two looks at every client's lag
MAX_IDLE_SECONDS = 75  # longer than proxies keep a connection, so that we do not close one just as it is reused
_MAX_LAG = 60  # seconds, while a request or a reply is under way
_MAX_LAG_UNDER_PRESSURE = 10  # while the server stops, or holds more than `_PRESSURE_BYTES` for its clients
_PRESSURE_BYTES = 2**29
_STOPPING_SECONDS = 45  # that a client may take in all after SIGTERM, however steady it is
_SHED_ONE_IN = 16  # of the connections of a flood, when there are too many


class Connection(HttpToolsProtocol):
    """One client. The application finds it in its scope's state, since ASGI cannot tell that it lags or has gone."""

    def __init__(self, *arguments: Any, max_connections: int, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.app_state = self.app_state | {"client": self}
        self.is_idle = True
        self.held_bytes = 0  # of a body that is arriving, or of a reply that is leaving
        self.seconds_since_stop = 0.0  # that the server has waited for this client since SIGTERM
        self._all = cast(set[Connection], self.connections)
        self._max_connections = max_connections
        self._kept_pace_until = time.monotonic()
        self._unsent_bytes = 0  # at the last look
        self._header_bytes = 0
        self._unparsed = b""  # which waits, and reading with it, until the pipeline is empty
        self._answering: RequestResponseCycle | None = None  # whereas uvicorn's `cycle` is the latest to have arrived
        self._cancel_scope: asyncio.Timeout | None = None

    @property
    def is_waiting_for_client(self) -> bool:
        """Whether the client has a reply to read, or a request to begin or to finish."""
        if self.transport.get_write_buffer_size() or self.cycle is None or self.cycle.response_complete:
            return True
        return self.cycle.more_body and not self.flow.read_paused

    def lag(self) -> float:
        """Seconds since the client last took some of its reply, or by which it is behind with its request."""
        now, unsent_bytes = time.monotonic(), self.transport.get_write_buffer_size()
        if unsent_bytes != self._unsent_bytes or not self.is_waiting_for_client:
            self._kept_pace_until, self._unsent_bytes = now, unsent_bytes
        return now - self._kept_pace_until

    def drop(self, status: int = 408, why: str = "The request stalled, or came too slowly. Send it again.") -> None:
        """Aborts the connection, since `close` would wait for the reply to be read. A sender is told why."""
        has_begun_reply = self._answering is not None and self._answering.response_started
        if not self.is_idle and not has_begun_reply:
            body = json.dumps({"error": why})
            head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(STATUS_LINE[status] + f"{head}\r\n\r\n{body}".encode())
        self.transport.abort()
        self._all.discard(self)

    @contextlib.asynccontextmanager
    async def cancel_on_disconnect(self) -> AsyncIterator[None]:
        """Cancels the block as soon as the client has gone, and raises ClientDisconnect."""
        if self.transport.is_closing():
            raise ClientDisconnect
        try:
            async with asyncio.timeout(None) as self._cancel_scope:
                yield
        except TimeoutError:
            raise ClientDisconnect from None
        finally:
            self._cancel_scope = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, self.pipeline)
        if len(self._all) > self._max_connections:
            _shed_connections(self._all)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._answering is not None:
            self._answering.disconnected = True
        if self._cancel_scope is not None:
            self._cancel_scope.reschedule(0)

    def data_received(self, data: bytes) -> None:
        self._unparsed += data
        self._parse()

    def _parse(self) -> None:
        """Parses what has arrived, a piece at a time, until a request has to wait for an earlier one."""
        parsed = 0
        while parsed < len(self._unparsed) and not self.pipeline and not self.transport.is_closing():
            piece = self._unparsed[parsed : parsed + _PARSED_AT_ONCE]
            parsed += len(piece)
            self._header_bytes += len(piece)  # until a body or a message's end shows that the headers are over
            super().data_received(piece)
            if self._header_bytes > _MAX_HEADER_BYTES or len(self.headers or ()) > _MAX_HEADER_LINES:
                self.drop(431, f"The headers have more than {_MAX_HEADER_BYTES} bytes or {_MAX_HEADER_LINES} lines.")
        self._unparsed = self._unparsed[parsed:]

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.is_idle, self._kept_pace_until = False, time.monotonic()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if not self.pipeline:
            self._answering = self.cycle

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0
        self._kept_pace_until = min(self._kept_pace_until + len(body) / _MIN_UPLOAD_RATE, time.monotonic())

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._header_bytes = 0
        self.flow.resume_reading()  # or a hang-up would not be seen

    def on_response_complete(self) -> None:
        self.is_idle, self._kept_pace_until = not self.pipeline, time.monotonic()
        self._answering = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()
        self._parse()


class _PipelineFlowControl(FlowControl):
    """Reads no more while pipelined requests wait. Uvicorn would read thousands for each one that it answers."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


async def drop_lagging(connections: Collection[Connection], stopping: asyncio.Event) -> None:
    """Drops the clients that lag too much, for as long as the server runs."""
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        is_memory_short = sum(connection.held_bytes for connection in connections) > _PRESSURE_BYTES
        for connection in list(connections):
            max_lag = MAX_IDLE_SECONDS if connection.is_idle else _MAX_LAG
            if stopping.is_set() or (is_memory_short and connection.held_bytes > SMALL_BYTES):
                max_lag = _MAX_LAG_UNDER_PRESSURE
            if stopping.is_set() and connection.is_waiting_for_client:
                connection.seconds_since_stop += _CHECK_SECONDS
            if connection.lag() > max_lag or connection.seconds_since_stop > _STOPPING_SECONDS:
                connection.drop()


def _shed_connections(connections: Collection[Connection]) -> None:
    """Drops the slowest of the most common size, so that a flood of idle connections, say, does not end an upload."""
    by_size = defaultdict[int, list[Connection]](list)  # within a factor of two in the bytes that they hold
    for connection in connections:
        if connection.is_waiting_for_client:
            by_size[connection.held_bytes.bit_length()].append(connection)
    flood = max(by_size.values(), key=len)
    flood.sort(key=Connection.lag, reverse=True)
    for connection in flood[: len(flood) // _SHED_ONE_IN + 1]:
        connection.drop(503, "The server has too many connections. Try again later.")
