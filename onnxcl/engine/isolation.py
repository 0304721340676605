"""onnxruntime in other processes, since some malformed nodes crash it, and Ctrl-C cannot stop it."""

from __future__ import annotations

import pickle
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakSet, finalize

from onnxcl.child import Child, Crashed

_places = threading.Semaphore(4)  # processes, for as many threads that call at once
_lock = threading.Lock()
_idle: list[_Process] = []
_keys = count()
_sessions: dict[int, Any] = {}  # in the process that does the work


class Recipe(NamedTuple):
    model: bytes | str  # or its path
    weights: Mapping[str, Any] = {}  # inputs that are the same in every call
    is_reference: bool = False  # then the graph is not rewritten, and ONNX's own evaluator never stands in


class Failure(Exception):
    """What onnxruntime said, or how its process ended."""

    def __init__(self, message: str, is_open: bool) -> None:
        super().__init__(message, is_open)
        self.message, self.is_open = message, is_open  # whether the model was accepted


class Isolated:
    """A session, which any of the processes may serve."""

    def __init__(self) -> None:
        self._key, self._homes = next(_keys), WeakSet[_Process]()
        finalize(self, _forget, self._key, self._homes)

    def run(self, recipe: Callable[[], Recipe], outputs: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
        """`recipe` is called whenever a process has yet to open the model."""
        with _places:
            with _lock:
                process = max(_idle, key=self._homes.__contains__, default=None)
                if process is not None:
                    _idle.remove(process)
            if process is None or not process.is_alive:
                process = _Process()
            try:
                if process not in self._homes:
                    process.ask(self._key, recipe())
                    self._homes.add(process)
                return process.ask(self._key, (list(outputs), dict(feed)))
            finally:
                if process.is_alive:
                    _idle.append(process)


def _forget(key: int, homes: WeakSet[_Process]) -> None:
    for process in homes:
        process.unwanted.append(key)


class _Process:
    """Where no child can be started, it does the work itself."""

    def __init__(self) -> None:
        self.unwanted = deque[int]()  # sessions to drop with the next request
        self._child: Child | None = None
        with suppress(OSError):
            self._child = Child()

    @property
    def is_alive(self) -> bool:
        return self._child is None or self._child.is_alive

    def ask(self, key: int, request: Any) -> list[Any]:
        arguments = [self.unwanted.popleft() for _ in range(len(self.unwanted))], key, request
        try:
            reply = self._child.call(_answer, *arguments) if self._child else _answer(*arguments)
        except Crashed as crash:
            reply = f"its process crashed (status {crash.status})"
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            reply = f"an input is no array, list or dict ({error})"
        if isinstance(reply, str):
            raise Failure(reply, is_open=not isinstance(request, Recipe))
        return reply


def _answer(unwanted: list[int], key: int, request: Any) -> list[Any] | str:
    for old in unwanted:
        _sessions.pop(old, None)
    try:
        if isinstance(request, Recipe):
            _sessions[key] = _open(request), request.weights
            return []
        (session, weights), (outputs, feed) = _sessions[key], request
        return list(session.run(outputs, {**feed, **weights}))
    except Exception as error:  # neither runtime has a base class for its errors
        return " ".join(str(error).split())[:600] or type(error).__name__


def _open(recipe: Recipe) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # which leaves the cores to a CPU device
    if recipe.is_reference:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # By its full name, because onnxcl can stand in for onnxruntime.InferenceSession.
    session = onnxruntime.capi.onnxruntime_inference_collection.InferenceSession
    try:
        return session(recipe.model, options, providers=["CPUExecutionProvider"])
    except Exception:
        if not recipe.is_reference:
            from onnx.reference import ReferenceEvaluator

            with suppress(Exception):
                return ReferenceEvaluator(recipe.model)
        raise
