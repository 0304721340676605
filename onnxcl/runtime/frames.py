"""From the sizes of a call to its launches and the shapes of its results."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat

import numpy as np

from onnxcl.graph.dims import Dim
from onnxcl.graph.dtypes import Data
from onnxcl.graph.evaluator import evaluator
from onnxcl.plan.plan import Plan
from onnxcl.runtime.array import Room
from onnxcl.runtime.opencl.driver import Kernel, Queue
from onnxcl.runtime.opencl.launches import Enqueued, Launches
from onnxcl.runtime.opencl.pacing import Pacer

_WORKERS_PER_CORE = 8  # of an elastic launch, so that a core that falls behind is not waited for


@dataclass(frozen=True)
class Frame:
    """Everything about a call that follows from its sizes."""

    launches: Launches  # with the loops unrolled, and long ones in pieces
    places: list[int]  # of each of those among the plan's launches
    shapes: list[tuple[int, ...]]  # of the outputs
    rooms: list[Room]  # of those that are written in place
    values: list[int]  # of the plan's distinct sizes
    sizes: Data  # the symbols' values


class Framer:
    """A plan has many sizes but few distinct ones, so each is evaluated once and a new size costs little."""

    def __init__(self, plan: Plan, cores: int, threads: int | None) -> None:
        """Give each distinct size its place in `Frame.values`, those of the intermediate tensors first."""
        workers = threads or cores * _WORKERS_PER_CORE
        places: dict[str, int] = {}
        distinct: list[Dim] = []

        def numbered(sizes: Iterable[Dim]) -> list[int]:
            numbers = []
            for size in sizes:
                numbers.append(places.setdefault(str(size), len(distinct)))  # by text, since `==` would add a guard
                if numbers[-1] == len(distinct):
                    distinct.append(size)
            return numbers

        self.scratch = numbered(tensor.size for tensor in plan.scratch)
        self.needs = list(distinct)  # the distinct sizes of the intermediate tensors
        shapes: dict[tuple[int, ...], int] = {}
        self._shape = [shapes.setdefault(tuple(numbered(spec.shape)), len(shapes)) for spec in plan.outputs.values()]
        self._shapes = list(shapes)
        rooms: dict[tuple[int, int], int] = {}
        self._room = [rooms.setdefault((x.axis, numbered([x.room])[0]), len(rooms)) for x in plan.in_place.values()]
        self._rooms = list(rooms)
        ranges: dict[tuple[int, int, int], int] = {}  # the groups, the most of them to launch, and their size
        self._range = [
            ranges.setdefault((groups, workers if x.elastic else sys.maxsize, x.group_size), len(ranges))
            for x, groups in zip(plan.launches, numbered(x.groups for x in plan.launches), strict=True)
        ]
        self._ranges, self._group = list(ranges), [(x.group_size, 1) for x in plan.launches]
        self._loops: list[tuple[int | None, range]] = []
        for loop, run in groupby(range(len(plan.launches)), lambda place: plan.launches[place].loop):
            body = list(run)
            self._loops.append((numbered([loop[1]])[0] if loop else None, range(body[0], body[-1] + 1)))
        self._evaluate = evaluator(distinct)
        self._symbols, self._dtype, self._pacer = plan.sizes, plan.size_dtype, Pacer(plan, cores, self._range)
        self._latest: tuple[list[int], Launches, list[int]] | None = None

    def frame(self, sizes: Mapping[str, int], kernels: Sequence[Kernel], queue: Queue) -> Frame:
        values = self._evaluate(sizes)
        counts = [values[groups] for groups, _, _ in self._ranges]
        # A decoder has a new size with every token, but mostly the same launches.
        key = [*counts, *(values[iterations] for iterations, _ in self._loops if iterations is not None)]
        if (latest := self._latest) is None or latest[0] != key:
            latest = self._latest = key, *self._launches(values, counts, kernels, queue)
        symbols = np.array([sizes[name] for name in self._symbols], self._dtype)
        shapes = [tuple(map(values.__getitem__, shape)) for shape in self._shapes]
        rooms = [Room(axis, values[number]) for axis, number in self._rooms]
        return Frame(*latest[1:], [shapes[n] for n in self._shape], [rooms[n] for n in self._room], values, symbols)

    def _launches(
        self, values: list[int], counts: list[int], kernels: Sequence[Kernel], queue: Queue
    ) -> tuple[Launches, list[int]]:
        ranges = [(min(values[groups], most) * size, 1) for groups, most, size in self._ranges]
        assert (0, 1) not in ranges, "OpenCL 1.2 has no empty launches"
        once: list[Enqueued] = list(zip(kernels, map(ranges.__getitem__, self._range), self._group, repeat(None)))
        launches, places = list[Enqueued](), list[int]()
        for iterations, body in self._loops:
            if iterations is None:
                launches += once[body.start : body.stop]
                places += body
            else:  # a launch's offset counts the iterations
                launches += [(*once[place][:3], (0, n)) for n in range(values[iterations]) for place in body]
                places += list(body) * values[iterations]
        launches, places, cuts = self._pacer.pace(launches, places, counts)
        return Launches(queue, launches, cuts), places
