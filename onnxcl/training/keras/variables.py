"""Keras's variables by name, and their values."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from onnxcl.graph.dtypes import Data
from onnxcl.training.source import Batch

Key = TypeVar("Key")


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


def values_of(variables: Mapping[Key, Any]) -> dict[Key, Data]:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}
