"""The routes of the Open Inference Protocol as an ASGI application, behind a token and limits."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import logging
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

import onnxcl
from onnxcl.bridges.serve_batcher import Batcher
from onnxcl.bridges.serve_metrics import Metrics
from onnxcl.bridges.serve_protocol import HEADER_LENGTH, VERSION, Interface
from onnxcl.errors import DeviceError, Error
from onnxcl.inference.session import InferenceSession

_Endpoint = Callable[[Request], Awaitable[Response]]
_BODY_SECONDS = 60  # a stalled upload must not hold a place in the queue, or a shutdown, for ever


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    queue: int  # requests for one model that are being received, are waiting or are running
    batch_rows: Mapping[str, int] = field(default_factory=dict)  # by model; the others are not batched
    wait_seconds: float = 0


@dataclass
class _Served:
    interface: Interface
    batcher: Batcher
    pending: int = 0


class Service:
    def __init__(self, sessions: Mapping[str, InferenceSession], limits: Limits, token: str | None) -> None:
        self._limits, self._token, self._metrics = limits, token, Metrics()
        self._models = {name: self._serve(name, session) for name, session in sessions.items()}
        routes = [
            Route("/v2/health/live", partial(_status, "live")),
            Route("/v2/health/ready", partial(_status, "ready")),
            Route("/v2", self._guarded(_describe_server)),
            Route("/metrics", self._guarded(self._report)),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [
                Route(model, self._guarded(self._describe_model)),
                Route(f"{model}/ready", self._guarded(self._is_ready)),
                Route(f"{model}/infer", self._guarded(self._infer), methods=["POST"]),
            ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal}, lifespan=self._lifespan)

    def _serve(self, name: str, session: InferenceSession) -> _Served:
        interface, limits = Interface(name, session.get_inputs(), session.get_outputs()), self._limits
        rows, on_call = limits.batch_rows.get(name, 1), partial(self._metrics.count_call, name)
        served = _Served(interface, Batcher(name, session, list(interface.outputs), rows, limits.wait_seconds, on_call))
        self._metrics.pending.labels(name).set_function(lambda: served.pending)
        return served

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        yield
        for model in self._models.values():
            await asyncio.to_thread(model.batcher.close)

    def _guarded(self, endpoint: _Endpoint) -> _Endpoint:
        async def guarded(request: Request) -> Response:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if self._token is not None and not (
                scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._token.encode())
            ):
                message = "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN'."
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            return await endpoint(request)

        return guarded

    def _model(self, request: Request) -> _Served:
        name, version = request.path_params["name"], request.path_params.get("version", VERSION)
        if name not in self._models:
            raise HTTPException(404, f"There is no model {name!r}. The models are: {', '.join(self._models)}.")
        if version != VERSION:
            raise HTTPException(404, f"The model {name!r} has only the version {VERSION}, not {version!r}.")
        return self._models[name]

    async def _describe_model(self, request: Request) -> Response:
        return _json(self._model(request).interface.metadata())

    async def _is_ready(self, request: Request) -> Response:
        return _json({"name": self._model(request).interface.name, "ready": True})

    async def _report(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _infer(self, request: Request) -> Response:
        model, began = self._model(request), time.monotonic()
        name = model.interface.name
        try:
            response = await self._answer(model, request)
            self._metrics.request_seconds.labels(name).observe(time.monotonic() - began)
        except HTTPException as error:
            response = await _refusal(request, error)
        except Error as error:  # the model has been read, so short of the device it is these inputs that do not suit it
            response = _json({"error": str(error)}, 500 if isinstance(error, DeviceError) else 400)
        except Exception as error:
            logging.getLogger("onnxcl").exception("A request for the model %r failed.", name)
            response = _json({"error": f"{type(error).__name__} in the server, whose log has the details."}, 500)
        self._metrics.requests.labels(name, response.status_code).inc()
        return response

    async def _answer(self, model: _Served, request: Request) -> Response:
        if model.pending >= self._limits.queue:
            message = f"The queue is full, with {model.pending} requests. Try again later, or raise --max-queue."
            raise HTTPException(503, message, {"Retry-After": "1"})
        model.pending += 1  # before the body is read, so that the two limits together bound the memory
        try:
            question = model.interface.read(
                await _receive(request, self._limits.body_bytes), request.headers.get(HEADER_LENGTH)
            )
            results = await asyncio.wrap_future(model.batcher.submit(question.feed))
        finally:
            model.pending -= 1
        body, length = model.interface.write(question, results)
        if length is None:
            return Response(body, media_type="application/json")
        return Response(body, headers={HEADER_LENGTH: str(length)}, media_type="application/octet-stream")


async def _receive(request: Request, most: int) -> bytes:
    def check(size: int) -> None:
        if size > most:
            raise HTTPException(413, f"The body has more than {most} bytes. Send less at once, or raise --max-body.")

    check(int(request.headers.get("content-length", 0)))
    chunks, size = [], 0
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                check(size := size + len(chunk))
                chunks.append(chunk)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    body, encoding = b"".join(chunks), request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise HTTPException(415, f"The Content-Encoding is {encoding!r}. Use gzip, deflate or none.")
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # which takes either header
    with contextlib.suppress(zlib.error):
        check(len(body := inflater.decompress(body, most + 1)))
    if not inflater.eof:
        raise HTTPException(400, f"The body is not {encoding} data, or is cut short.")
    return body


async def _status(key: str, request: Request) -> Response:
    return _json({key: True})


async def _describe_server(request: Request) -> Response:
    return _json({"name": "onnxcl", "version": onnxcl.__version__, "extensions": ["binary_tensor_data"]})


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    is_routers = error.detail in ("Not Found", "Method Not Allowed")
    message = f"This server does not answer {request.method} {request.scope['path']}." if is_routers else error.detail
    return _json({"error": message}, error.status_code, error.headers)


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, unlike Starlette's own, since a message may quote text that UTF-8 cannot encode."""
    return Response(json.dumps(content), status, headers, "application/json")
