"""The routes of the Open Inference Protocol as an ASGI application, behind a token and limits."""

from __future__ import annotations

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
from onnxcl.bridges.serve.bodies import in_turn, inflated, receive_body, reply
from onnxcl.bridges.serve.budget import Budget, Client
from onnxcl.bridges.serve.metrics import Metrics
from onnxcl.bridges.serve.protocol import HEADER_LENGTH, VERSION, Answer, Interface
from onnxcl.errors import DeviceError, Error
from onnxcl.inference.session import InferenceSession

_Endpoint = Callable[[Request], Awaitable[ASGIApp]]
_HUNG_UP = 499  # nginx's status for a connection that ended before its reply began
_CLOSING_SECONDS = 2


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    queue: int  # requests for one model that have arrived, and are waiting or running
    batch_rows: Mapping[str, int] = field(default_factory=dict)  # by model; the others are not batched
    wait_seconds: float = 0


@dataclass
class _Served:
    interface: Interface
    batcher: Batcher
    budget: Budget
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
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    def close(self) -> bool:
        """For when no request is left. Whether all work has ended: a kernel or a compiler cannot be interrupted."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        ended = [model.batcher.close(deadline) for model in self._models.values()]
        return all(ended)

    def _serve(self, name: str, session: InferenceSession) -> _Served:
        limits = self._limits
        rows, on_call = limits.batch_rows.get(name, 1), partial(self._metrics.count_call, name)
        interface = Interface(name, session.get_inputs(), session.get_outputs(), is_batched=rows > 1)
        batcher = Batcher(name, session, list(interface.outputs), rows, limits.wait_seconds, on_call)
        served = _Served(interface, batcher, Budget(limits.queue, limits.body_bytes))
        self._metrics.pending.labels(name).set_function(lambda: served.pending)
        self._metrics.held.labels(name).set_function(lambda: served.budget.held)
        return served

    def _guarded(self, endpoint: _Endpoint) -> _Endpoint:
        async def guarded(request: Request) -> ASGIApp:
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

    async def _infer(self, request: Request) -> ASGIApp:
        return partial(self._exchange, self._model(request))

    async def _exchange(self, model: _Served, scope: Scope, receive: Receive, send: Send) -> None:
        """From the body's first byte to the reply's last, unless the client goes before that."""
        client: Client = scope.get("state", {}).get("client") or Client()
        try:
            with contextlib.suppress(ClientDisconnect):
                async with client.attended():
                    response = await self._respond(model, Request(scope, receive), client)
                    await response(scope, receive, send)
        finally:
            model.budget.release(client)

    async def _respond(self, model: _Served, request: Request, client: Client) -> Response:
        name, began = model.interface.name, time.monotonic()
        response = Response(status_code=_HUNG_UP)
        try:
            answer = await self._answer(model, request, client)
            _claim(model.budget, client, answer.nbytes)
            response = reply(answer)
            self._metrics.request_seconds.labels(name).observe(time.monotonic() - began)
        except ClientDisconnect:
            raise
        except HTTPException as error:
            response = await _refusal(request, error)
        except Error as error:  # the model has been read, so short of the device it is these inputs that do not suit it
            response = _json({"error": str(error)}, 500 if isinstance(error, DeviceError) else 400)
            error.__traceback__ = error.__context__ = None  # cycles, which would keep the inputs until a collection
        except Exception as error:
            logging.getLogger("onnxcl").exception("A request for the model %r failed.", name)
            response = _json({"error": f"{type(error).__name__} in the server, whose log has the details."}, 500)
        finally:
            self._metrics.requests.labels(name, response.status_code).inc()
        return response

    async def _answer(self, model: _Served, request: Request, client: Client) -> Answer:
        interface, most, length = model.interface, self._limits.body_bytes, request.headers.get(HEADER_LENGTH)
        self._check_queue(model)  # which spares the upload
        body = await receive_body(request, most, partial(_claim, model.budget, client))
        model.budget.release(client)
        self._check_queue(model)
        model.pending += 1  # only now, so that an upload holds no place, however slow it is
        try:
            body = await inflated(body, request.headers.get("content-encoding", "identity").lower(), most)
            effort = interface.reading_effort(body, length)
            question = await in_turn(effort, partial(interface.read, body, length))
            del body  # JSON takes several times the memory of its tensors
            results = await asyncio.wrap_future(model.batcher.submit(question.feed))
            effort = interface.writing_effort(question, results)
            return await in_turn(effort, partial(interface.write, question, results))
        finally:
            model.pending -= 1

    def _check_queue(self, model: _Served) -> None:
        if model.pending >= self._limits.queue:
            message = f"The queue is full, with {model.pending} requests. Try again later, or raise --max-queue."
            raise HTTPException(503, message, {"Retry-After": "1"})


def _claim(budget: Budget, client: Client, size: int) -> None:
    if not budget.claim(client, size):
        message = f"Uploads and unread replies hold {budget.held} bytes. Try again later, or raise --max-queue."
        raise HTTPException(503, message, {"Retry-After": "1"})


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
