"""Running a model stage by stage, and compiling a stage when none of its plans fits the call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from onnxcl.compiler import compile_graph
from onnxcl.graph.dims import Expr, assume, hint, product, recording
from onnxcl.graph.dtypes import FLOAT16, Data, is_integer
from onnxcl.graph.node import SMALL
from onnxcl.graph.primitives import Spec
from onnxcl.graph.tensor import Tensor
from onnxcl.inference.symbols import History
from onnxcl.operators.lower import Stage, lower
from onnxcl.operators.model import Model
from onnxcl.plan.signature import Signature
from onnxcl.plan.target import Target
from onnxcl.runtime.array import Array
from onnxcl.runtime.device import Link
from onnxcl.runtime.executable import Executable, Frame, GroupTooLarge, Weights
from onnxcl.runtime.fallback import Region
from onnxcl.runtime.probe import with_tensor_cores

_PLANS = 8  # for each stage; the one unused for longest makes room
_CALLS = 1024  # remembered combinations of sizes, for each stage
_BUCKET = 8  # a GPU's tiles suit sizes within this factor of those that they were chosen for


@dataclass(eq=False)
class Variant:
    """One stage, compiled for the calls that fit `signature`."""

    signature: Signature
    executable: Executable
    lowered: tuple[int, ...]
    fallback: dict[int, str]
    region: Region | None
    live: frozenset[str]
    is_last: bool
    last_used: int = 0


class Call(NamedTuple):
    variant: Variant
    sizes: dict[str, int]
    frame: Frame
    seconds: Sequence[float] = ()  # of each launch, when the run was timed


@dataclass
class Step:
    """The plans that start from one set of values."""

    variants: list[Variant] = field(default_factory=list)
    calls: dict[Hashable, Call] = field(default_factory=dict)
    deciding: list[str] = field(default_factory=list)  # the values whose contents decide shapes
    history: History = field(default_factory=History)


class Runner:
    def __init__(
        self,
        model: Model,
        device: Link,
        target: Target,
        threads: int | None,
        on_fallback: Callable[[Mapping[int, str]], None],
    ) -> None:
        self.model, self.link, self.kernels_built = model, device, 0
        self._target, self._threads, self._on_fallback = target, threads, on_fallback
        self._wanted = [value.name for value in model.outputs]
        self._steps: dict[frozenset[str], Step] = {}
        self._weights = Weights()
        self._lock = threading.Lock()
        self._clock = 0

    def run(self, feed: Mapping[str, Any], *, to_host: bool, repeats: int = 0) -> tuple[dict[str, Any], list[Call]]:
        """The model's outputs, and the calls that made them. Only outputs of the last stage surely heed `to_host`.

        With `repeats`, each stage is also timed that often.
        """
        values, calls = dict(feed), list[Call]()
        while not calls or not calls[-1].variant.is_last:
            call = self.select(values)
            if repeats:
                call = call._replace(seconds=call.variant.executable.time(call.frame, values, repeats))
            calls.append(call)
            variant = call.variant
            method = variant.executable.run if to_host and variant.is_last else variant.executable.execute
            values.update(method(call.frame, values))
            if variant.region is not None:
                values.update(variant.region.run({n: on_host(values[n]) for n in variant.region.reads if n in values}))
            values = {name: values[name] for name in variant.live}
        return {name: values[name] if name in values else self.model.initializer(name) for name in self._wanted}, calls

    def select(self, values: Mapping[str, Any]) -> Call:
        with self._lock:
            step = self._steps.get(names := frozenset(values)) or self._steps.setdefault(names, Step())
            specs = {name: _spec(value) for name, value in values.items()}
            contents = {name: on_host(values[name]) for name in step.deciding}
            call = step.calls.get(_key(specs, contents))
            if call is None:
                matches = ((variant, variant.signature.match(specs, contents)) for variant in step.variants)
                variant, sizes = next(((v, sizes) for v, sizes in matches if sizes is not None), (None, None))
                if variant is None or sizes is None:
                    variant = self._add_variant(step, values, specs, contents)
                    sizes = variant.signature.match(specs, contents)
                    assert sizes is not None, "a plan must fit the call that it was compiled for"
                if len(step.calls) >= _CALLS:
                    del step.calls[next(iter(step.calls))]
                call = step.calls[_key(specs, contents)] = Call(variant, sizes, variant.executable.frame(sizes))
            call.variant.last_used = self._clock = self._clock + 1
            return call

    def _add_variant(
        self, step: Step, values: Mapping[str, Any], specs: Mapping[str, Spec | None], contents: dict[str, Data]
    ) -> Variant:
        symbols: dict[tuple[int, int], Expr] = {}
        known: dict[str, Data] = {}
        patterns = {
            name: spec and Spec(step.history.generalise(name, map(int, spec.shape), symbols), spec.dtype)
            for name, spec in sorted(specs.items())
        }

        def read(name: str, as_sizes: bool) -> Tensor:
            if name not in contents:
                contents[name] = on_host(values[name])
                step.deciding.append(name)
            data = contents[name]
            if name not in known:
                known[name] = data.copy()
                if as_sizes and is_integer(data.dtype) and data.size <= SMALL:
                    sizes = step.history.generalise((name, "contents"), map(int, data.flat), symbols)
                    known[name] = np.array(sizes, object).reshape(data.shape)
            return Tensor.of(known[name], data.dtype)

        with recording() as guards:
            stage = lower(self.model, patterns, read, self._target.lacking)
            self._on_fallback(stage.fallback)
            if self._target.skeleton == "gpu":
                _guard_bucket(list(symbols.values()))
            executable = self._build(stage, tuple(symbol.key for symbol in symbols.values()))
        self.kernels_built += executable.kernels_built
        if len(step.variants) >= _PLANS:
            step.variants.remove(stale := min(step.variants, key=lambda variant: variant.last_used))
            step.calls = {key: call for key, call in step.calls.items() if call.variant is not stale}
        region = Region(self.model, list(stage.fallback), stage.live) if stage.fallback else None
        signature = Signature(patterns, known, tuple(guards))
        variant = Variant(signature, executable, stage.lowered, stage.fallback, region, stage.live, stage.is_last)
        step.variants.append(variant)
        return variant

    def _build(self, stage: Stage, sizes: tuple[str, ...]) -> Executable:
        while True:
            target = self._target
            if target.options.precision != "fp32" or any(x.dtype == FLOAT16 for x in stage.graph.nodes):
                target = with_tensor_cores(self.link, target)
            plan = compile_graph(stage.graph, target, sizes)
            try:
                return Executable(plan, self.link, self._threads, self._weights, self._blame)
            except GroupTooLarge as refused:
                self._target = replace(self._target, group_size=1 << (refused.args[0] - 1).bit_length() - 1)

    def _blame(self, origin: tuple[int, ...]) -> str:
        nodes = " or ".join(map(self.model.label, origin))
        return f"{nodes} was given an index that is out of range. Check the inputs that it indexes with."


def on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, Array) else value


def _spec(value: Any) -> Spec | None:
    return Spec(value.shape, value.dtype) if isinstance(value, np.ndarray | Array) else None


def _key(specs: Mapping[str, Spec | None], contents: Mapping[str, Data]) -> Hashable:
    return *specs.items(), *(data.tobytes() for data in contents.values())


def _guard_bucket(symbols: list[Expr]) -> None:
    work, low = product(symbols), 1
    while low * _BUCKET <= hint(work):
        low *= _BUCKET
    assume(work - low)
    assume(low * _BUCKET - 1 - work)
