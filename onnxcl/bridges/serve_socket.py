"""Listening on a port, and running an ASGI application there until a signal ends it."""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from onnxcl.errors import InputError

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than proxies keep a connection, so that we do not close one just as it is reused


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


def serve_on(listener: socket.socket, app: ASGIApp, announce: Callable[[str], None]) -> None:
    """SIGTERM and Ctrl-C stop the listening, and this returns once the accepted requests have their answers."""
    config = uvicorn.Config(
        app, ws="none", log_level="warning", access_log=False, backlog=_BACKLOG, timeout_keep_alive=_KEEP_ALIVE_SECONDS
    )
    server = uvicorn.Server(config)
    # Uvicorn ends by raising the signal again, for the handler that it found. The default one would make that a crash.
    earlier = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        listener.listen(_BACKLOG)
        host, port = listener.getsockname()[:2]
        announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        server.run([listener])
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
