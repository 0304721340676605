"""Listening on a port, and running an ASGI application there until a signal ends it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from onnxcl.bridges.serve.connection import IDLE_PATIENCE, Connection, watch
from onnxcl.errors import InputError

_BACKLOG = 2048
_ACCEPTED_AT_ONCE = 8  # few, so that a flood is thinned out before it takes the last file descriptors
_SPARE_CONNECTIONS = 4096  # beyond those whose requests are queued
_UNSENT_BYTES = 2**16  # that the system takes from us. With its usual megabytes, a slow reader would look stalled


def bind(host: str, port: int) -> socket.socket:
    """It refuses connections until `serve_on`, so that a port can be claimed before the models are loaded."""
    try:
        # With the protocol's number, without which asyncio leaves Nagle's delay on.
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        try:
            if os.name == "posix":  # on Windows it would let two servers share the port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    return listener


def serve_on(listener: socket.socket, app: ASGIApp, queued: int, announce: Callable[[str], None]) -> None:
    """SIGTERM and Ctrl-C stop the listening, and this returns once the accepted requests have their answers.

    `queued` is how many requests the application may keep waiting.
    """
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        with contextlib.suppress(OSError):  # which sandboxes may lack
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    config = uvicorn.Config(
        app,
        http=cast(Any, partial(Connection, most=_allow_connections(queued + _SPARE_CONNECTIONS))),
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        backlog=_ACCEPTED_AT_ONCE,
        timeout_keep_alive=IDLE_PATIENCE,
    )
    server = _Server(config, announce)
    # Uvicorn ends by raising the signal again, for the handler that it found. The default one would make that a crash.
    earlier = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        server.run([listener])
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, announce: Callable[[str], None]) -> None:
        super().__init__(config)
        self._announce, self._stopping = announce, asyncio.Event()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._watch = asyncio.create_task(watch(cast(set[Connection], self.server_state.connections), self._stopping))
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio has one number for this and for how many it accepts at once
            host, port = listener.getsockname()[:2]
            self._announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping.set()
        await super().shutdown(sockets)


def _allow_connections(wanted: int) -> int:
    """Raises the limit on open files as far as it helps, and leaves half of them for the compiler and the cache."""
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
