"""Finding the plan for the next stage of a call: in memory, else in the cache, else by compiling."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnxcl.engine.archive import Archive, Compiled
from onnxcl.engine.interruptions import Abandoned, Cold, is_wanted, warm_only
from onnxcl.engine.source import Fallen, Source
from onnxcl.engine.symbols import History, open_axes
from onnxcl.engine.values import on_host
from onnxcl.errors import ModelError
from onnxcl.graph.dims import Expr, TooLong, evaluate, recording
from onnxcl.graph.dtypes import Data, is_integer
from onnxcl.graph.node import SMALL
from onnxcl.graph.primitives import Constant, Spec
from onnxcl.plan.plan import Plan
from onnxcl.plan.signature import Signature
from onnxcl.plan.target import Target
from onnxcl.runtime.array import Array
from onnxcl.runtime.executable import Executable
from onnxcl.runtime.frames import Frame
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.weights import Weights

# These import onnx or the compiler, which a start from stored plans does without.
if TYPE_CHECKING:
    from onnxcl.engine.building import Builder
    from onnxcl.engine.fallback import Region
    from onnxcl.importer.model import Model

_PLANS = 8  # for each stage; the one unused for longest makes room
_CALLS = 1024  # remembered combinations of sizes, for each stage
_LAUNCHES = 2**18  # in those calls together, since their loops are unrolled
_TENSORS = (np.ndarray, Array)


@dataclass(eq=False)
class Variant:
    """One stage, compiled for the calls that fit `signature`."""

    source: Source
    signature: Signature
    executable: Executable
    details: dict[str, Any]  # what is stored with the plan
    known: dict[str, Constant]
    lowered: tuple[int, ...]
    hosted: tuple[int, ...]
    fallback: dict[int, str]
    tasks: tuple[Region | int, ...]  # what the host does afterwards: a region to compute, or a node to drive
    live: frozenset[str]
    is_last: bool
    last_used: int = 0

    @property
    def model(self) -> Model:
        return self.source.model


class Call(NamedTuple):
    variant: Variant
    sizes: dict[str, int]
    frame: Frame
    known: dict[str, Data]
    seconds: Sequence[float] = ()  # of each launch, when the run was timed


@dataclass
class Step:
    """The plans that start from one set of values."""

    variants: list[Variant] = field(default_factory=list)
    calls: dict[Hashable, Call] = field(default_factory=dict)
    launches: int = 0  # in `calls`
    deciding: list[str] = field(default_factory=list)  # the values whose contents decide shapes
    history: History = field(default_factory=History)


class Planner:
    """Holds the plans of a model, or of one of its subgraphs. Threads may share it."""

    def __init__(
        self,
        source: Source,
        device: Context,
        target: Target,
        threads: int | None,
        on_fallback: Callable[[Sequence[Fallen]], None],
        weights: Weights,
        draws: Iterator[int],
    ) -> None:
        self.source, self.context, self._target, self._threads = source, device, target, threads
        self._on_fallback, self._weights, self._draws = on_fallback, weights, draws
        self.kernels_built = 0
        self._steps: dict[frozenset[str], Step] = {}
        self._archive = Archive(source, device, target)
        self._lock = threading.Lock()  # of the steps' plans and calls
        self._compiling = threading.Lock()  # taken first. Calls that have a plan never wait for it
        self._clock = 0

    @property
    def model(self) -> Model:
        return self.source.model

    @cached_property
    def _builder(self) -> Builder:
        from onnxcl.engine.building import Builder

        return Builder(self.context, self._target)

    def stages(self) -> list[tuple[Archive, Compiled]]:
        with self._lock:
            variants = [variant for step in self._steps.values() for variant in step.variants]
        return [(self._archive, Compiled(x.signature, x.executable, x.details)) for x in variants]

    def clear(self) -> None:
        with self._compiling, self._lock:
            for step in self._steps.values():
                step.variants, step.calls, step.launches = [], {}, 0

    def select(self, values: Mapping[str, Any], earlier: Sequence[Call] = ()) -> Call:
        """The next stage's call, after those that were made `earlier` in this run."""
        if (wanted := is_wanted.get()) and not wanted():
            raise Abandoned
        if (call := self._find(values)) is None:
            if warm_only.get():
                raise Cold
            with self._compiling:
                if (call := self._find(values)) is None:  # the thread before this one may have compiled the same
                    self._add_variant(values, earlier)
                    call = self._find(values)
        assert call is not None, "a plan must fit the call that it was compiled for"
        return call

    def _find(self, values: Mapping[str, Any]) -> Call | None:
        with self._lock:
            step = self._steps.get(names := frozenset(values)) or self._steps.setdefault(names, Step())
            contents = {name: on_host(values[name]) for name in step.deciding} if step.deciding else {}
            call = step.calls.get(_key(values, contents)) or _add_call(step, values, contents)
            if call is not None:
                call.variant.last_used = self._clock = self._clock + 1
            return call

    def _add_variant(self, values: Mapping[str, Any], earlier: Sequence[Call]) -> None:
        step, specs = self._steps[frozenset(values)], _specs(values)
        contents: dict[str, Data] = {}

        def look(name: str) -> Data:
            if name not in contents:
                contents[name] = on_host(values[name])
            if name not in step.deciding:
                step.deciding.append(name)
            return contents[name]

        self.context.check()
        self._expect_changes(step.history, values, earlier)
        try:
            signature, executable, details = self._restore(step, specs, look) or self._compile(step, specs, look)
        except TooLong:
            step.history.is_pinned = True
            signature, executable, details = self._restore(step, specs, look) or self._compile(step, specs, look)
        self.kernels_built += executable.kernels_built
        variant = Variant(
            source=self.source,
            signature=signature,
            executable=executable,
            details=details,
            known=details["known"],
            lowered=details["lowered"],
            hosted=details["hosted"],
            fallback=dict(details["fallback"]),
            tasks=self._tasks(details["hosted"], details["fallback"], details["live"]),
            live=details["live"],
            is_last=details["is_last"],
        )
        with self._lock:
            if len(step.variants) >= _PLANS:
                step.variants.remove(min(step.variants, key=lambda variant: variant.last_used))
                step.calls, step.launches = {}, 0
            step.variants.append(variant)

    def _expect_changes(self, history: History, values: Mapping[str, Any], earlier: Sequence[Call]) -> None:
        """A size that has a symbol in an earlier stage gets one here too.

        A large model takes too long to compile twice, so there the same goes for the sizes that it declares open, and
        for those that data decides.
        """
        is_hasty = self.source.is_large
        for name in self.source.required if is_hasty else ():
            rank = len(getattr(values.get(name), "shape", ()))
            history.expect(name, open_axes(self.source.ports[name].shape or (), rank))
        moving: set[int] = set()  # the present values of symbolic sizes
        for variant, sizes, *_ in (call for call in earlier if call.variant.source is self.source):
            moving.update(sizes.values())
            for name, spec in variant.executable.plan.outputs.items():
                history.inherit(name, spec.shape)
                moving.update(evaluate(size, sizes) for size in spec.shape if isinstance(size, Expr))
                if is_hasty and is_integer(spec.dtype):
                    history.expect((name, "contents"), range(SMALL))
            for name, constant in variant.known.items():
                history.inherit((name, "contents"), constant.value.flat)
            # The host's results have no symbols to pass on, so their sizes can only be recognised.
            for name in (name for number in variant.hosted for name in self.model.nodes[number].output if is_hasty):
                shape = getattr(values.get(name), "shape", ())
                history.expect(name, (axis for axis, size in enumerate(shape) if size in moving))

    def _restore(self, step: Step, specs: Mapping[str, Spec | None], look: Callable[[str], Data]) -> Compiled | None:
        """The cache gives a small model only the plan that it would compile, so earlier processes change nothing."""
        for offer in self._archive.offers(frozenset(specs)):
            signature = offer.signature
            if self.source.is_large:
                step.history.recall(signature)
            if any((spec is None) != (specs[name] is None) for name, spec in signature.specs.items()):
                continue
            contents = {name: look(name) for name in signature.contents}
            if signature.match(specs, contents) is None:
                continue
            is_expected = _would_compile(step.history, signature, specs, contents)
            if (is_expected or offer.is_saved or self.source.is_large) and (stored := self._archive.load(offer)):
                plan, details, digests, binaries = stored
                self._on_fallback([Fallen.of(self.model, *entry) for entry in details["fallback"].items()])
                blame = details["messages"].__getitem__
                executable = Executable(
                    plan, self.context, self._threads, self._weights, blame, self._draws, digests, binaries
                )
                return Compiled(signature, executable, details)
        return None

    def _compile(self, step: Step, specs: Mapping[str, Spec | None], look: Callable[[str], Data]) -> Compiled:
        from onnxcl.engine.building import guard_bucket
        from onnxcl.graph.tensor import Tensor, constant
        from onnxcl.importer.lower import lower

        symbols: dict[tuple[int, int], Expr] = {}
        known: dict[str, Data] = {}
        patterns = _patterns(step.history, specs, symbols)

        def read(name: str, as_sizes: bool) -> Tensor:
            data = look(name)
            if name not in known:
                known[name] = data.copy()
                if as_sizes and is_integer(data.dtype) and data.size <= SMALL:
                    sizes = step.history.generalise((name, "contents"), map(int, data.flat), symbols)
                    known[name] = np.array(sizes, object).reshape(data.shape)
            return Tensor.of(known[name], data.dtype)

        with recording() as guards:
            try:
                stage = lower(self.model, patterns, read, self._builder.target.lacking)
            except ModelError:
                if symbols:  # fail once more, with this call's numbers in the message
                    lower(self.model, specs, lambda name, _: constant(look(name)), self._builder.target.lacking)
                raise
            self._on_fallback([Fallen.of(self.model, *entry) for entry in stage.fallback.items()])
            guard_bucket(self._builder.target, list(symbols.values()))
            executable = self._builder.build(stage.graph, tuple(x.key for x in symbols.values()), self._executable)
        details = {name: x for name, x in vars(stage).items() if name != "graph"}
        details["messages"] = {origin: self._blame(origin) for origin in executable.plan.faults}
        compiled = Compiled(Signature(patterns, known, tuple(guards)), executable, details)
        self._archive.store(compiled)
        return compiled

    def _tasks(
        self, hosted: Sequence[int], fallback: Mapping[int, str], live: frozenset[str]
    ) -> tuple[Region | int, ...]:
        tasks: list[Region | int] = []
        for is_fallback, group in groupby(hosted, fallback.__contains__):
            numbers = list(group)
            if is_fallback:
                from onnxcl.engine.fallback import Region

                others = set(hosted).difference(numbers)
                tasks.append(Region(self.model, numbers, live.union(*(self.model.reads[n] for n in others))))
            else:
                tasks += numbers
        return tuple(tasks)

    def _executable(self, plan: Plan) -> Executable:
        return Executable(plan, self.context, self._threads, self._weights, self._blame, self._draws)

    def _blame(self, origin: tuple[int, ...]) -> str:
        nodes = " or ".join(map(self.model.label, origin))
        return f"{nodes} was given an index that is out of range. Check the inputs that it indexes with."


def _add_call(step: Step, values: Mapping[str, Any], contents: Mapping[str, Data]) -> Call | None:
    """None if no plan of the step fits."""
    specs = _specs(values)
    for variant in step.variants:
        if (sizes := variant.signature.match(specs, contents)) is not None:
            break
    else:
        return None
    while len(step.calls) >= _CALLS or step.launches > _LAUNCHES:
        step.launches -= len(step.calls.pop(next(iter(step.calls))).frame.launches)
    known = {name: _evaluated(x, sizes) for name, x in variant.known.items()}
    call = step.calls[_key(values, contents)] = Call(variant, sizes, variant.executable.frame(sizes), known)
    step.launches += len(call.frame.launches)
    return call


def _patterns(
    history: History, specs: Mapping[str, Spec | None], symbols: dict[tuple[int, int], Expr]
) -> dict[str, Spec | None]:
    return {
        name: spec and Spec(history.generalise(name, map(int, spec.shape), symbols), spec.dtype)
        for name, spec in sorted(specs.items())
    }


def _would_compile(
    history: History, signature: Signature, specs: Mapping[str, Spec | None], contents: Mapping[str, Data]
) -> bool:
    """Whether `signature` has its symbols where compiling now would put them. `history` sees the call either way."""
    symbols: dict[tuple[int, int], Expr] = {}
    pairs: list[tuple[Any, Any]] = [
        (spec.shape, stored.shape)
        for name, spec in _patterns(history, specs, symbols).items()
        if spec and (stored := signature.specs[name])
    ]
    for name, data in signature.contents.items():
        if data.dtype == object:
            pairs.append((history.generalise((name, "contents"), map(int, contents[name].flat), symbols), data.flat))
    return all(list(map(str, ours)) == list(map(str, theirs)) for ours, theirs in pairs)  # `==` would add a guard


def _evaluated(known: Constant, sizes: Mapping[str, int]) -> Data:
    if known.value.dtype != object:
        return np.array(known.value, order="C")
    return np.array([evaluate(size, sizes) for size in known.value.flat]).astype(known.dtype).reshape(known.value.shape)


def _specs(values: Mapping[str, Any]) -> dict[str, Spec | None]:
    return {name: Spec(x.shape, x.dtype) if isinstance(x, _TENSORS) else None for name, x in values.items()}


def _key(values: Mapping[str, Any], contents: Mapping[str, Data]) -> Hashable:
    specs = [(name, x.shape, x.dtype) if isinstance(x, _TENSORS) else name for name, x in values.items()]
    return *specs, *map(np.ndarray.tobytes, contents.values())
