"""Listening on a port, and running an ASGI application there until a signal ends it."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from onnxcl.bridges.serve.connection import MAX_IDLE_SECONDS, Connection, drop_lagging
from onnxcl.errors import InputError

_BACKLOG = 2048
_ACCEPTED_AT_ONCE = 8  # few, so that a flood is thinned out before it takes the last file descriptors
_SPARE_CONNECTIONS = 4096  # beyond those whose requests are queued
_UNSENT_BYTES = 2**16  # that the system takes from us. With its usual megabytes, a slow reader would look stalled

if sys.platform != "win32":
    _STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

    def _run(server: uvicorn.Server, listener: socket.socket) -> None:
        server.run([listener])

else:
    _STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
    _CLIENT_HAS_GONE = (64, 1236)  # ERROR_NETNAME_DELETED and ERROR_CONNECTION_ABORTED

    class _Proactor(asyncio.IocpProactor):
        """asyncio's own closes the listening socket for good when a client goes before it has been accepted."""

        def accept(self, listener: socket.socket) -> asyncio.Future[Any]:
            return asyncio.ensure_future(self._accept(listener))

        async def _accept(self, listener: socket.socket) -> Any:
            while True:
                try:
                    return await super().accept(listener)
                except OSError as error:
                    if error.winerror not in _CLIENT_HAS_GONE and not isinstance(error, ConnectionError):
                        raise

    def _run(server: uvicorn.Server, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: asyncio.ProactorEventLoop(_Proactor())) as runner:
            runner.run(server.serve([listener]))


@contextlib.contextmanager
def bind(host: str, port: int) -> Iterator[socket.socket]:
    """Claims a port before the models are loaded. The socket refuses connections until `serve_on`."""
    with contextlib.ExitStack() as stack:
        try:
            # With the protocol's number, without which asyncio leaves Nagle's delay on.
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            if os.name == "posix":  # on Windows it would let two servers share the port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            message = f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
            raise InputError(message) from None
        yield listener


def serve_on(listener: socket.socket, app: ASGIApp, queued: int, announce: Callable[[str], None]) -> None:
    """Serves until SIGTERM, Ctrl-C or Ctrl-Break, and returns once the accepted requests have their answers.

    `queued` is how many requests the application may keep waiting. `announce` is told the server's URL.
    """
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        with contextlib.suppress(OSError):  # which sandboxes may lack
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    config = uvicorn.Config(
        app,
        http=cast(Any, partial(Connection, max_connections=_allow_connections(queued + _SPARE_CONNECTIONS))),
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        backlog=_ACCEPTED_AT_ONCE,
        timeout_keep_alive=MAX_IDLE_SECONDS,
    )
    server = _Server(config, announce)
    # Uvicorn ends by raising the signal again, for the handler that it found. The default one would make that a crash.
    earlier = {number: signal.signal(number, server.handle_exit) for number in _STOP_SIGNALS}
    try:
        _run(server, listener)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, announce: Callable[[str], None]) -> None:
        super().__init__(config)
        self._announce, self._stopping = announce, asyncio.Event()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        connections = cast(set[Connection], self.server_state.connections)
        self._watchdog = asyncio.create_task(drop_lagging(connections, self._stopping))
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio has one number for this and for how many it accepts at once
            host, port = listener.getsockname()[:2]
            self._announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping.set()
        await super().shutdown(sockets)


def _allow_connections(wanted: int) -> int:
    """How many connections fit, once the limit on open files is raised. Half are left for the compiler and cache."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = 2 * wanted if hard == resource.RLIM_INFINITY else min(2 * wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
        except (OSError, ValueError):  # macOS has a lower limit than it states
            files = soft
    return files // 2
