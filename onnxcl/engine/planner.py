"""Finding the plan for the next stage of a call: in memory, else in the cache, else by compiling."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from onnxcl.engine import donation
from onnxcl.engine.archive import Archive, Compiled
from onnxcl.engine.compiling import compiling
from onnxcl.engine.engine import Engine
from onnxcl.engine.interruptions import Abandoned, Cold, is_wanted, warm_only
from onnxcl.engine.source import Fallen, Source
from onnxcl.engine.symbols import Patterns, SizeHistory, open_axes
from onnxcl.engine.values import on_host
from onnxcl.engine.variants import Variants, specs_of
from onnxcl.graph.dims import Expr, evaluate
from onnxcl.graph.dtypes import Data, is_integer
from onnxcl.graph.node import SMALL
from onnxcl.graph.primitives import Constant, Spec
from onnxcl.plan.signature import Signature
from onnxcl.runtime.executable import Executable
from onnxcl.runtime.frames import Frame

# These import onnx or the compiler, which a start from stored plans does without.
if TYPE_CHECKING:
    from onnxcl.engine.fallback import Region
    from onnxcl.importer.model import Model

_PLANS = 8  # for each stage

OnFallback: TypeAlias = Callable[[Sequence[Fallen]], None]


@dataclass(eq=False)
class Variant:
    """One stage, compiled for the calls that fit `signature`."""

    source: Source
    signature: Signature
    executable: Executable
    details: dict[str, Any]  # what is stored with the plan
    known: dict[str, Constant]
    hosted: tuple[int, ...]
    fallback: dict[int, str]
    tasks: tuple[Region | int, ...]  # what the host does afterwards: a region to compute, or a node to drive
    live: frozenset[str]
    is_last: bool

    @property
    def model(self) -> Model:
        return self.source.model


class Call(NamedTuple):
    variant: Variant
    sizes: dict[str, int]
    frame: Frame
    known: dict[str, Data]
    seconds: Sequence[float] = ()  # of each launch, when the run was timed


class Planner:
    """Holds the plans of a model, or of one of its subgraphs. Threads may share it."""

    def __init__(self, source: Source, engine: Engine, on_fallback: OnFallback) -> None:
        self.source, self._engine, self._on_fallback = source, engine, on_fallback
        self.kernels_built = 0
        self._stages: dict[frozenset[str], Variants[Variant, Call]] = {}  # by the values that each starts from
        self._archive = Archive(source, engine.context, engine.target)
        self._lock = threading.Lock()  # of the stages' plans and calls
        self._compiling = threading.Lock()  # taken first. Calls that have a plan never wait for it

    @property
    def model(self) -> Model:
        return self.source.model

    def stages(self) -> list[tuple[Archive, Compiled]]:
        with self._lock:
            variants = [variant for stage in self._stages.values() for variant in stage.compiled]
        return [(self._archive, Compiled(x.signature, x.executable, x.details)) for x in variants]

    def clear(self) -> None:
        self._archive.finish()
        with self._compiling, self._lock:
            for stage in self._stages.values():
                stage.clear()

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
            if (stage := self._stages.get(names := frozenset(values))) is None:
                stage = self._stages[names] = Variants(_prepare, _PLANS)
            return stage.find(
                values, {name: on_host(values[name]) for name in stage.deciding} if stage.deciding else {}
            )

    def _add_variant(self, values: Mapping[str, Any], earlier: Sequence[Call]) -> None:
        stage, specs = self._stages[frozenset(values)], specs_of(values)
        contents: dict[str, Data] = {}

        def look(name: str) -> Data:
            if name not in contents:
                contents[name] = on_host(values[name])
            if name not in stage.deciding:
                stage.deciding.append(name)
            return contents[name]

        self._engine.context.check()
        self._expect_changes(stage.history, values, earlier)
        if (compiled := self._restore(stage.history, specs, look)) is None:
            with compiling(self._engine.context), self._engine.building(len(self.model.nodes)):
                signature, (executable, details) = stage.compile(specs, self._engine.target, partial(self._build, look))
            details["is_pinned"] = stage.history.is_pinned
            self._archive.store(compiled := Compiled(signature, executable, details))
        signature, executable, details = compiled
        self.kernels_built += executable.kernels_built
        variant = Variant(
            source=self.source,
            signature=signature,
            executable=executable,
            details=details,
            known=details["known"],
            hosted=details["hosted"],
            fallback=dict(details["fallback"]),
            tasks=self._tasks(details["hosted"], details["fallback"], details["live"]),
            live=details["live"],
            is_last=details["is_last"],
        )
        with self._lock:
            stage.add(signature, variant)

    def _expect_changes(self, history: SizeHistory, values: Mapping[str, Any], earlier: Sequence[Call]) -> None:
        """A size that has a symbol in an earlier stage gets one here too.

        A large model takes too long to compile twice, so there the same goes for the sizes that it declares open, and
        for those that data decides.
        """
        is_large = self.source.is_large
        lengths = {(name, axis): length for name, axis, length in donation.lengths(self.source, specs_of(values))}
        history.lengths.update(lengths.items())
        if is_large and not lengths:
            for name in self.source.required:
                rank = len(getattr(values.get(name), "shape", ()))
                history.expect(name, open_axes(self.source.ports[name].shape or (), rank))
        moving: set[int] = set()  # the present values of symbolic sizes
        for variant, sizes, *_ in earlier:
            if variant.source is not self.source:
                continue
            moving.update(sizes.values())
            for name, spec in variant.executable.plan.outputs.items():
                history.inherit(name, spec.shape)
                moving.update(evaluate(size, sizes) for size in spec.shape if isinstance(size, Expr))
                if is_large and is_integer(spec.dtype):
                    history.expect((name, "contents"), range(SMALL))
            for name, constant in variant.known.items():
                history.inherit((name, "contents"), constant.value.flat)
            if is_large:  # the host's results have no symbols to pass on, so their sizes can only be recognised
                for name in (name for number in variant.hosted for name in self.model.nodes[number].output):
                    shape = getattr(values.get(name), "shape", ())
                    history.expect(name, (axis for axis, size in enumerate(shape) if size in moving))

    def _restore(
        self, history: SizeHistory, specs: Mapping[str, Spec | None], look: Callable[[str], Data]
    ) -> Compiled | None:
        """The cache gives a small model only the plan that it would compile, so earlier processes change nothing."""
        for offer in self._archive.offers(frozenset(specs)):
            signature = offer.signature
            if self.source.is_large:
                history.recall(signature)
            if any((spec is None) != (specs[name] is None) for name, spec in signature.specs.items()):
                continue
            contents = {name: look(name) for name in signature.contents}
            if signature.match(specs, contents) is None:
                continue
            is_expected = _would_compile(history, signature, specs, contents) or offer.is_pinned
            if (is_expected or offer.is_saved or self.source.is_large) and (stored := self._archive.load(offer)):
                plan, details, digests, binaries = stored
                self._report(details["fallback"])
                executable = self._engine.load(plan, details["messages"].__getitem__, digests, binaries)
                return Compiled(signature, executable, details)
        return None

    def _build(self, look: Callable[[str], Data], patterns: Patterns) -> tuple[Executable, dict[str, Any]]:
        from onnxcl.graph.tensor import Tensor
        from onnxcl.importer.iterations import ALLOWED, lower_iterations
        from onnxcl.importer.lower import lower

        def read(name: str, as_sizes: bool) -> Tensor:
            data = look(name)
            return Tensor.of(patterns.note_contents(name, data, as_sizes), data.dtype)

        specs, lacking = patterns.specs, self._engine.target.lacking
        if ALLOWED in specs:
            stage = lower_iterations(self.model, specs, read, lacking)
        else:
            stage = lower(self.model, specs, read, lacking, donation.donated(specs))
        self._report(stage.fallback)
        executable = self._engine.compile(stage.graph, patterns.symbols, self._blame)
        details = {name: x for name, x in vars(stage).items() if name != "graph"}
        if marker := donation.donation_in(patterns.specs):
            details["live"] = stage.live | {marker}
        patterns.is_bucketed = not executable.plan.in_place  # a decoder must not compile again as its text grows
        details["messages"] = {origin: self._blame(origin) for origin in executable.plan.faults}
        return executable, details

    def _report(self, fallback: Mapping[int, str]) -> None:
        self._on_fallback([Fallen.of(self.model, number, reason) for number, reason in fallback.items()])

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

    def _blame(self, origin: tuple[int, ...]) -> str:
        nodes = " or ".join(map(self.model.label, origin))
        return f"{nodes} was given an index that is out of range. Check the inputs that it indexes with."


def _prepare(variant: Variant, sizes: dict[str, int]) -> tuple[Call, int]:
    known = {name: _evaluated(x, sizes) for name, x in variant.known.items()}
    frame = variant.executable.frame(sizes)
    return Call(variant, sizes, frame, known), len(frame.launches)


def _would_compile(
    history: SizeHistory, signature: Signature, specs: Mapping[str, Spec | None], contents: Mapping[str, Data]
) -> bool:
    """Whether `signature` has its symbols where compiling now would put them. `history` sees the call either way."""
    patterns = Patterns(history, specs)
    pairs: list[tuple[Any, Any]] = [
        (spec.shape, stored.shape)
        for name, spec in patterns.specs.items()
        if spec and (stored := signature.specs[name])
    ]
    for name, data in signature.contents.items():
        if data.dtype == object:
            pairs.append((patterns.note_contents(name, contents[name], as_sizes=True).flat, data.flat))
    return all(list(map(str, ours)) == list(map(str, theirs)) for ours, theirs in pairs)  # `==` would add a guard


def _evaluated(known: Constant, sizes: Mapping[str, int]) -> Data:
    if known.value.dtype != object:
        return np.array(known.value, order="C")
    return np.array([evaluate(size, sizes) for size in known.value.flat]).astype(known.dtype).reshape(known.value.shape)
