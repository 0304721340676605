"""The routes of the Open Inference Protocol as an ASGI application, behind a token and limits."""

import asyncio
import contextlib
import hmac
import json
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

import onnxcl
from onnxcl.bridges.serve.batcher import Batcher
from onnxcl.bridges.serve.bodies import decompress, http_response, offload, receive_body
from onnxcl.bridges.serve.budget import MemoryBudget
from onnxcl.bridges.serve.connection import Connection
from onnxcl.bridges.serve.metrics import Metrics
from onnxcl.bridges.serve.protocol import HEADER_LENGTH, VERSION, InferResponse, ModelInterface
from onnxcl.errors import DeviceError, Error
from onnxcl.inference.session import InferenceSession

_Endpoint = Callable[[Request], Awaitable[ASGIApp]]
_CLIENT_CLOSED_REQUEST = 499  # nginx's status for a connection that ended before its reply began
_CLOSING_SECONDS = 2


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    queue: int  # requests for one model that have arrived, and are waiting or running
    batch_rows: Mapping[str, int] = field(default_factory=dict)  # by model; the others are not batched
    wait_seconds: float = 0


class _ServedModel:
    """One model's way from a request to its reply."""

    def __init__(self, name: str, session: InferenceSession, limits: Limits, metrics: Metrics) -> None:
        self.name, self._limits, self._metrics = name, limits, metrics
        rows = limits.batch_rows.get(name, 1)
        self.interface = ModelInterface(name, session.get_inputs(), session.get_outputs(), is_batched=rows > 1)
        outputs = list(self.interface.outputs)
        self.batcher = Batcher(name, session, outputs, rows, limits.wait_seconds, partial(metrics.count_call, name))
        self._budget = MemoryBudget(limits.queue, limits.body_bytes)
        self._pending = 0
        metrics.pending.labels(name).set_function(lambda: self._pending)
        metrics.held_bytes.labels(name).set_function(lambda: self._budget.held_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves one request, from the body's first byte to the reply's last, unless the client goes before that."""
        client: Connection = scope["state"]["client"]
        try:
            with contextlib.suppress(ClientDisconnect):
                async with client.cancel_on_disconnect():
                    response = await self._respond(Request(scope, receive), client)
                    await response(scope, receive, send)
        finally:
            self._budget.release(client)

    async def _respond(self, request: Request, client: Connection) -> Response:
        """The results or the error as an HTTP response, counted in the metrics."""
        began = time.monotonic()
        response = Response(status_code=_CLIENT_CLOSED_REQUEST)
        try:
            results = await self._infer(request, client)
            self._claim(client, results.nbytes)
            response = http_response(results)
            self._metrics.request_seconds.labels(self.name).observe(time.monotonic() - began)
        except ClientDisconnect:
            raise
        except HTTPException as error:
            response = await _refusal(request, error)
        except Error as error:  # the model has loaded, so unless the device failed, the inputs are at fault
            response = _json({"error": str(error)}, 500 if isinstance(error, DeviceError) else 400)
            error.__traceback__ = error.__context__ = None  # cycles, which would keep the inputs until a collection
        except Exception as error:
            logging.getLogger("onnxcl").exception("A request for the model %r failed.", self.name)
            response = _json({"error": f"{type(error).__name__} in the server, whose log has the details."}, 500)
        finally:
            self._metrics.requests.labels(self.name, response.status_code).inc()
        return response

    async def _infer(self, request: Request, client: Connection) -> InferResponse:
        interface, max_bytes = self.interface, self._limits.body_bytes
        header_length = request.headers.get(HEADER_LENGTH)
        self._check_queue()  # before the upload too, which would be in vain
        body = await receive_body(request, max_bytes, partial(self._claim, client))
        self._budget.release(client)
        self._check_queue()
        self._pending += 1  # only now, so that an upload holds no place, however slow it is
        try:
            body = await decompress(body, request.headers.get("content-encoding", "identity").lower(), max_bytes)
            asked = await offload(interface.read_cost(body, header_length), interface.read, body, header_length)
            del body  # JSON takes several times the memory of its tensors
            results = await asyncio.wrap_future(self.batcher.submit(asked.feed))
            return await offload(interface.write_cost(asked, results), interface.write, asked, results)
        finally:
            self._pending -= 1

    def _check_queue(self) -> None:
        if self._pending >= self._limits.queue:
            raise _overloaded(f"The queue is full, with {self._pending} requests.")

    def _claim(self, client: Connection, size: int) -> None:
        if not self._budget.claim(client, size):
            raise _overloaded(f"Uploads and unread replies hold {self._budget.held_bytes} bytes.")


class Service:
    """Routes requests to models. Its `app` is the ASGI application."""

    def __init__(self, sessions: Mapping[str, InferenceSession], limits: Limits, token: str | None) -> None:
        self._token, self._metrics = token, Metrics()
        self._models = {name: _ServedModel(name, session, limits, self._metrics) for name, session in sessions.items()}
        server = {"name": "onnxcl", "version": onnxcl.__version__, "extensions": ["binary_tensor_data"]}
        routes = [
            Route("/v2/health/live", partial(_constant, {"live": True})),
            Route("/v2/health/ready", partial(_constant, {"ready": True})),
            Route("/v2", self._behind_token(partial(_constant, server))),
            Route("/metrics", self._behind_token(self._report_metrics)),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [
                Route(model, self._behind_token(self._describe_model)),
                Route(f"{model}/ready", self._behind_token(self._report_ready)),
                Route(f"{model}/infer", self._behind_token(self._model), methods=["POST"]),
            ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    def close(self) -> bool:
        """Call it once no request is left. False if work goes on: a kernel or a compiler cannot be interrupted."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        ended = [model.batcher.close(deadline) for model in self._models.values()]
        return all(ended)

    def _behind_token(self, endpoint: _Endpoint) -> _Endpoint:
        async def checked(request: Request) -> ASGIApp:
            if self._token is not None and not _has_token(request, self._token):
                message = "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN'."
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            return await endpoint(request)

        return checked

    async def _model(self, request: Request) -> _ServedModel:
        """The model that a request names. As an endpoint's result, Starlette calls it to serve that request."""
        name, version = request.path_params["name"], request.path_params.get("version", VERSION)
        if name not in self._models:
            raise HTTPException(404, f"There is no model {name!r}. The models are: {', '.join(self._models)}.")
        if version != VERSION:
            raise HTTPException(404, f"The model {name!r} has only the version {VERSION}, not {version!r}.")
        return self._models[name]

    async def _describe_model(self, request: Request) -> Response:
        return _json((await self._model(request)).interface.metadata())

    async def _report_ready(self, request: Request) -> Response:
        return _json({"name": (await self._model(request)).name, "ready": True})

    async def _report_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _has_token(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode())


def _overloaded(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause} Try again later, or raise --max-queue.", {"Retry-After": "1"})


async def _constant(content: object, request: Request) -> Response:
    return _json(content)


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = error.detail
    if message in ("Not Found", "Method Not Allowed"):  # from Starlette's router
        message = f"This server does not answer {request.method} {request.scope['path']}."
    return _json({"error": message}, error.status_code, error.headers)


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A response in ASCII, unlike Starlette's own, since a message may quote text that UTF-8 cannot encode."""
    return Response(json.dumps(content), status, headers, "application/json")
