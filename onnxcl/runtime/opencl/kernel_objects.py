"""Kernel objects that are only ever bound and enqueued, and never called as Python functions.

pyopencl generates Python code for calling each kernel object. That code stays in `linecache` for good, under a name
that takes longer to choose the more of them there are: a leak with every session, and quadratic time for a large one.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from onnxcl.runtime.opencl.driver import cl, invoker

_state = threading.local()  # other users of pyopencl in the process still get their code
_generate: Callable[..., Any] = invoker.generate_enqueue_and_set_args


def new_kernel(program: cl.Program, name: str) -> cl.Kernel:
    _state.is_ours = True
    try:
        return cl.Kernel(program, name)
    finally:
        _state.is_ours = False


def _generate_for_others(*arguments: Any, **options: Any) -> Any:
    return (None, None) if getattr(_state, "is_ours", False) else _generate(*arguments, **options)


invoker.generate_enqueue_and_set_args = _generate_for_others
