"""Calling TensorFlow Lite's interpreter in another process, since some files abort it and some loops never end."""

import functools
import os
from typing import Any

from onnxcl.child import Child, Crashed
from onnxcl.converters.lite import worker


def ask(seconds: float, **request: Any) -> list[Any] | str:
    """What `worker.answer` returns. Raises `Crashed` or `Hung`."""
    try:
        child, sources = _worker(os.getpid())
    except OSError:
        return worker.answer(**request)
    sources.add(hash(request["source"]))
    try:
        return child.call(functools.partial(worker.answer, **request), timeout=seconds)
    except BaseException as error:
        _worker.cache_clear()
        if isinstance(error, Crashed) and len(sources) > 1:  # an earlier file may have done the harm
            return ask(seconds, **request)
        raise


@functools.cache
def _worker(owner: int) -> tuple[Child, set[int]]:
    """One for each process that converts, with the hashes of the files that it has seen."""
    child = Child()
    child.call(worker.load)  # which no time limit should pay for
    return child, set()
