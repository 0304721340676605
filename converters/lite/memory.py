"""Refusing tensors that would exhaust the memory. A file of a few bytes can declare them."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from onnxcl.errors import ConversionError

# Bytes for each element. The check holds several copies, some in float64, of inputs, outputs and unpacked constants.
COPIED, COMPUTED = 48, 8


def check_room(name: str, shape: Sequence[int], bytes_per_element: int) -> None:
    """An open size counts as 1."""
    needed, limit = abs(math.prod(shape)) * bytes_per_element, _memory()
    if needed > limit:
        raise ConversionError(
            f"The tensor '{name}' has the shape {list(shape)}, so converting takes about {needed / 2**30:.0f} GB of "
            f"memory, and this process may use {limit / 2**30:.0f} GB.\n"
            "If that shape is wrong, the file is damaged. Otherwise make it with smaller or open sizes."
        )


@functools.cache
def _memory() -> float:
    """The least of the machine's, the container's and the process's, where the system tells them."""
    limits = [math.inf]
    if sys.platform != "win32":
        import resource

        limits += [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)
