"""The compiled stages of large models, kept on disk so that the next process neither lowers nor renders them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any

import numpy as np

from onnxcl.graph.dtypes import Data
from onnxcl.operators.model import Model
from onnxcl.plan.encoding import decode, encode
from onnxcl.plan.plan import Plan
from onnxcl.plan.signature import Signature
from onnxcl.plan.target import Target
from onnxcl.runtime import cache as disk
from onnxcl.runtime.device import Link, as_bytes

_FEWEST_NODES = 2000  # a smaller model compiles in about the time that reading its packed weights would take
_MOST_BYTES = 2**30  # of weights: the cache has no size limit
_PLANS = 8  # for each stage


def is_large(model: Model) -> bool:
    return len(model.nodes) >= _FEWEST_NODES


class Archive:
    """Entries are keyed by the model, the device and the compiler's own source, so none outlives a change to them."""

    def __init__(self, model: Model, device: Link, target: Target) -> None:
        self._model, self._device, self._target = model, device, target
        self._is_used = is_large(model)

    def signatures(self, names: frozenset[str]) -> list[tuple[Signature, str]]:
        """For the stage that starts from the values `names`: each stored signature, and the key to `load` it by."""
        return list(_read(self._key(names)) or ()) if self._is_used else []

    def load(self, key: str) -> tuple[Plan, dict[str, Any]] | None:
        found: tuple[Plan, dict[str, Any]] | None = _read(key)
        return found

    def store(self, signature: Signature, plan: Plan, details: dict[str, Any]) -> None:
        if self._is_used and sum(data.nbytes for data in plan.weights) <= _MOST_BYTES:
            names = frozenset(signature.specs)
            key = self._key(names, signature)
            _write(key, (plan, details))
            others = [entry for entry in self.signatures(names) if entry[1] != key]
            _write(self._key(names), (*others[1 - _PLANS :], (signature, key)))

    def _key(self, *parts: Any) -> str:
        return _fingerprint(self._setting, *parts)

    @cached_property
    def _setting(self) -> str:
        handle = self._device.handle
        return _fingerprint(_compiler(), _facts(self._model), self._target, handle.name, handle.driver_version)


def _facts(model: Model) -> tuple[Any, ...]:
    nodes = tuple(_digest(node.SerializeToString(deterministic=True)) for node in model.nodes)
    weights = {name: _fingerprint(model.initializer(name)) for name in model.initializers}
    bodies = tuple(_facts(body) for named in model.bodies.values() for body in named.values())
    return nodes, weights, bodies, tuple(value.name for value in model.outputs), model.opsets


def _fingerprint(*parts: Any) -> str:
    return _digest(json.dumps(encode(parts, lambda data: _digest(_contents(data)))).encode())


def _write(key: str, value: Any) -> None:
    def keep(data: Data) -> str:
        name = _digest(contents := _contents(data))
        if disk.load("arrays", name) is None:
            disk.store("arrays", name, contents)
        return name

    disk.store("plans", key, json.dumps(encode(value, keep)).encode())


def _read(key: str) -> Any:
    def fetch(name: str) -> bytes:
        if (contents := disk.load("arrays", name)) is None:
            raise FileNotFoundError(name)
        return contents

    try:
        return (text := disk.load("plans", key)) and decode(json.loads(text), fetch)
    except FileNotFoundError:
        return None


def _contents(data: Data) -> bytes:
    return as_bytes(np.ascontiguousarray(data)).tobytes()


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


@cache
def _compiler() -> str:
    def sources(folder: Traversable) -> Iterator[bytes]:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if entry.is_dir():
                yield from sources(entry)
            elif entry.name.endswith((".py", ".cl")):
                yield entry.read_bytes()

    folders = ("graph", "plan", "operators", "codegen", "compiler", "inference", "kernels")
    return _digest(b"".join(text for name in folders for text in sources(resources.files(f"onnxcl.{name}"))))
