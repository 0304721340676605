"""From a graph to a plan that is bound to a device. Sessions, trainers and their workers all go through this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from onnxcl.engine.tuning import load_tiles
from onnxcl.graph.dims import Expr
from onnxcl.graph.dtypes import FLOAT16
from onnxcl.plan.plan import Plan
from onnxcl.plan.target import Options, Target
from onnxcl.runtime.entropy import numbered_keys
from onnxcl.runtime.executable import Blame, Executable, GroupTooLarge
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import Device
from onnxcl.runtime.opencl.program import Binary, Builder
from onnxcl.runtime.stepper import Stepper, Variable
from onnxcl.runtime.weights import Weights

if TYPE_CHECKING:
    from onnxcl.graph.graph import Graph

Bound = TypeVar("Bound", bound=Executable)
_MANY_NODES = 400  # of a graph that is likely to have enough kernels for several builders


class Engine:
    """Its plans share their weights on the device, and one series of random keys."""

    def __init__(
        self, device: Device, options: Options, threads: int | None = None, draws: Iterator[int] | None = None
    ) -> None:
        self.context = open_context(device)
        target = self.context.target(options)
        self.target = replace(target, tuned=load_tiles(device, target.options.portable) if options.tuned else {})
        self._threads, self._draws, self._weights = threads, draws or numbered_keys(), Weights()
        self._group_size = self.target.group_size  # the largest that its kernels have proved to allow

    def for_target(self, target: Target) -> Engine:
        """With the same weights, and random keys of its own."""
        engine = copy(self)
        engine.target, engine._draws = target, numbered_keys()
        return engine

    @contextmanager
    def building(self, nodes: int = 0) -> Iterator[Builder]:
        """For a graph of many `nodes`, helpers start at once, so that they are ready when its kernels are."""
        with Builder.shared(self.context, self._threads) as builder:
            if nodes >= _MANY_NODES:
                builder.start_helpers()
            yield builder

    def compile(self, graph: Graph, symbols: Sequence[Expr], blame: Blame) -> Executable:
        return self._build(graph, symbols, lambda plan: self.load(plan, blame))

    def compile_step(
        self,
        graph: Graph,
        symbols: Sequence[Expr],
        blame: Blame,
        variables: Mapping[str, Variable],
        updates: Mapping[str, str],
    ) -> Stepper:
        """`variables` stand for some of the graph's inputs. `updates` names the variable that an output is for."""
        return self._build(
            graph, symbols, lambda plan: Stepper(plan, self.context, self._weights, blame, variables, updates), updates
        )

    def load(
        self, plan: Plan, blame: Blame, digests: Sequence[str] = (), binaries: Sequence[Binary] = ()
    ) -> Executable:
        return Executable(plan, self.context, self._threads, self._weights, blame, self._draws, digests, binaries)

    def _build(
        self, graph: Graph, symbols: Sequence[Expr], bind: Callable[[Plan], Bound], updates: Mapping[str, str] = {}
    ) -> Bound:
        # A start from stored plans does without these.
        from onnxcl.compiler import compile_graph
        from onnxcl.engine.dot_probe import with_dot
        from onnxcl.engine.probe import with_features, with_matrix_units

        target, sizes = with_features(self.context, self.target), tuple(symbol.key for symbol in symbols)
        if target.options.precision != "fp32" or any(x.dtype == FLOAT16 for x in graph.nodes):
            target = with_matrix_units(self.context, target)
        target = with_dot(self.context, target, graph)
        with self.building(len(graph.nodes)) as builder:
            while True:
                try:
                    return bind(
                        compile_graph(
                            graph, replace(target, group_size=self._group_size), sizes, updates, builder.offer
                        )
                    )
                except GroupTooLarge as refused:
                    while self._group_size >= refused.size:
                        self._group_size //= 2
