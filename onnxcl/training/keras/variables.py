"""Keras's variables by name, and their values."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np

from onnxcl.graph.dtypes import Data
from onnxcl.training.source import Batch


def named(variables: Iterable[Any]) -> dict[str, Any]:
    """Each variable once, by its path. A path that is already taken gets a number."""
    found: dict[str, Any] = {}
    for variable in {id(variable): variable for variable in variables}.values():
        name, count = variable.path, 1
        while name in found or name in Batch._fields:
            count += 1
            name = f"{variable.path}_{count}"
        found[name] = variable
    return found


def values_of(variables: Mapping[str, Any]) -> dict[str, Data]:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


@contextlib.contextmanager
def standing_in(pairs: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Within the block, the Keras variable of each pair is backed by the TensorFlow variable beside it."""
    with contextlib.ExitStack() as stack:
        for variable, substitute in pairs:
            stack.enter_context(mock.patch.object(variable, "_value", substitute))
        yield
