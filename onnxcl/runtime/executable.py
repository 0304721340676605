"""A plan bound to a device. A steady call uploads, enqueues a flat list of launches, reads back, and waits once."""

from __future__ import annotations

import hashlib
import math
import operator
import secrets
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count, groupby, repeat
from weakref import WeakValueDictionary, finalize

import numpy as np

from onnxcl.compiler.plan_memory import plan_memory
from onnxcl.graph.dims import Dim, Expr
from onnxcl.graph.dtypes import Data
from onnxcl.graph.evaluator import evaluator
from onnxcl.graph.primitives import ENTROPY
from onnxcl.plan.plan import Plan
from onnxcl.runtime.array import Array, Faults, buffer_of, inherited_faults
from onnxcl.runtime.device import Link, as_bytes, check_process
from onnxcl.runtime.driver import cl, driver_errors
from onnxcl.runtime.program import build

_GROWTH = 1.5  # headroom once a buffer has proved too small, so that a size that creeps up seldom binds again
_LEAST_ROOM = 2**16  # bytes, for a tensor whose size varies: small ones would outgrow any headroom every few calls
_PATTERN = 128  # bytes: the longest that a fill takes
_UINT32 = struct.Struct("I").pack
_SHARES_PER_CORE = 8  # of an elastic launch, so that a core that falls behind is not waited for


class GroupTooLarge(Exception):
    """A built kernel allows fewer work-items in a group than its device does."""


@dataclass(frozen=True)
class Weight:
    data: Data
    buffer: cl.Buffer


Enqueued = tuple[cl.Kernel, tuple[int, int], tuple[int, int], tuple[int, int] | None]  # sizes and offset
Weights = WeakValueDictionary[tuple[str, bytes], Weight]  # by contents, so that a session's plans share them


@dataclass(frozen=True)
class Frame:
    """Everything about a call that follows from its sizes."""

    launches: list[Enqueued]  # with the loops unrolled
    places: list[int]  # of each of those among the plan's launches
    shapes: list[tuple[int, ...]]  # of the outputs
    values: list[int]  # of the plan's distinct sizes
    sizes: Data  # the symbols' values, in rows of `_PATTERN` bytes


class Executable:
    def __init__(
        self,
        plan: Plan,
        device: Link,
        threads: int | None,
        weights: Weights,
        blame: Callable[[tuple[int, ...]], str],
        draws: Iterator[int] | None = None,
    ) -> None:
        """`draws` numbers the calls for seeded random operators. A session's plans share it, so that none repeats."""
        self.link, self.kernels_built, self.arena_bytes = device, 0, 0
        self._shares = threads or device.handle.max_compute_units * _SHARES_PER_CORE
        self._messages = [blame(origin) for origin in plan.faults]
        self._lock = threading.RLock()  # setting a kernel's arguments is not thread-safe
        self._kernels: list[cl.Kernel] = []
        self._readers: dict[tuple[str, int], list[tuple[cl.Kernel, int, int]]] = {}
        self._staging: dict[tuple[str, int], cl.Buffer] = {}
        self._bound: dict[tuple[str, int], cl.Buffer | None] = {}  # setting an argument does not keep its buffer alive
        self._offsets: dict[tuple[str, int], int] = {}
        self._capacities: list[int] | None = None  # bytes, for each of `_needs`
        self._frame: Frame | None = None
        self._draws = draws or count()
        self._number_sizes(plan)
        self._pool = device.new_pool()  # results that the caller has dropped, for later calls of about their size
        finalize(self, self._pool.stop_holding)
        with driver_errors("preparing kernels"):
            self._create_kernels(plan)
            self._weights = [self._upload(data, weights) for data in plan.weights]
            for number, weight in enumerate(self._weights):
                self._bind(("weight", number), weight.buffer)
            self._sizes = device.allocate(8 * len(plan.sizes) + _PATTERN)
            self._bind(("sizes", 0), self._sizes)
        self.plan = replace(plan, weights=tuple(weight.data for weight in self._weights))

    def frame(self, sizes: Mapping[str, int]) -> Frame:
        """A plan has many sizes but few distinct ones, so each is evaluated once and a new size costs little."""
        values = self._evaluate(sizes)
        ranges = [(min(values[groups], most) * size, 1) for groups, most, size in self._ranges]
        assert (0, 1) not in ranges, "OpenCL 1.2 has no empty launches"
        once: list[Enqueued] = list(zip(self._kernels, map(ranges.__getitem__, self._range), self._group, repeat(None)))
        launches, places = list[Enqueued](), list[int]()
        for turns, body in self._loops:
            turn = once[body.start : body.stop]
            launches += turn if turns is None else [(*x[:3], (0, n)) for n in range(values[turns]) for x in turn]
            places += list(body) * (1 if turns is None else values[turns])
        dtype = self.plan.size_dtype
        row = _PATTERN // dtype.itemsize
        symbols = np.zeros((-(-len(self.plan.sizes) // row), row), dtype)
        symbols.flat[: len(self.plan.sizes)] = [sizes[name] for name in self.plan.sizes]
        shapes = [tuple(map(values.__getitem__, shape)) for shape in self._shapes]
        return Frame(launches, places, shapes, values, symbols)

    def time(self, frame: Frame, feed: Mapping[str, Data | Array], repeats: int) -> list[float]:
        """The median seconds that each launch takes on the device, when the whole plan runs."""
        with self._lock, driver_errors("profiling the model"):
            queue = cl.CommandQueue(self.link.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            self.run(frame, feed)  # which leaves everything bound and uploaded
            rounds = [[cl.enqueue_nd_range_kernel(queue, *launch) for launch in frame.launches] for _ in range(repeats)]
            queue.finish()
            seconds = [[(event.profile.end - event.profile.start) * 1e-9 for event in events] for events in rounds]
        return (
            np.bincount(frame.places, np.median(seconds, axis=0), len(self._kernels)).tolist() if frame.places else []
        )

    def run(self, frame: Frame, feed: Mapping[str, Data | Array]) -> dict[str, Data]:
        """Results on the host."""
        queue, specs = self.link.queue, self.plan.outputs.values()
        results = [np.empty(shape, spec.dtype) for shape, spec in zip(frame.shapes, specs, strict=True)]
        with self._lock, driver_errors("running the model"):
            self._enter(frame)
            transfers = []  # dropping a transfer's event would wait for it
            for number, name in enumerate(self.plan.inputs):
                if isinstance(x := self._given(feed, name), Array):
                    self._lend(("input", number), buffer_of(x))
                else:
                    staging = self._stage(("input", number), x.nbytes)
                    transfers.append(cl.enqueue_copy(queue, staging, as_bytes(x), is_blocking=False))
            buffers = [self._stage(("output", number), result.nbytes) for number, result in enumerate(results)]
            faults = self._launch(frame, feed)
            for result, buffer in zip(results, buffers, strict=True):
                if result.size:
                    transfers.append(cl.enqueue_copy(queue, as_bytes(result), buffer, is_blocking=False))
            if transfers:
                transfers[-1].wait()
            for flags in faults:
                flags.check()
        return dict(zip(self.plan.outputs, results, strict=True))

    def execute(self, frame: Frame, feed: Mapping[str, Data | Array], *, may_wait: bool = False) -> dict[str, Array]:
        """Results on the device, without waiting for them.

        A host array is copied into a new buffer, which waits for nothing. But a large new buffer is slow to touch, so
        with `may_wait` it goes into our own, once earlier work is done.
        """
        given = [self._given(feed, name) for name in self.plan.inputs]
        specs = list(zip(frame.shapes, (spec.dtype for spec in self.plan.outputs.values()), strict=True))
        with self._lock, driver_errors("running the model"):
            self._enter(frame)
            outputs = self._allocate_results([math.prod(shape) * dtype.itemsize for shape, dtype in specs])
            lent = {("output", number): buffer for number, buffer in enumerate(outputs)}
            for number, x in enumerate(given):
                if isinstance(x, Array):
                    lent["input", number] = buffer_of(x)
                elif may_wait and x.nbytes > _LEAST_ROOM:
                    cl.enqueue_copy(self.link.queue, self._stage(("input", number), x.nbytes), as_bytes(x))
                else:
                    lent["input", number] = self.link.allocate(x.nbytes, x)
            for key, buffer in lent.items():
                self._lend(key, buffer)
            faults = self._launch(frame, feed)
            self.link.queue.flush()
        arrays = (Array(self.link, buffer, *spec, faults) for buffer, spec in zip(outputs, specs, strict=True))
        return dict(zip(self.plan.outputs, arrays, strict=True))

    def _given(self, feed: Mapping[str, Data | Array], name: str) -> Data | Array:
        if name != ENTROPY:
            return feed[name]
        return np.array([next(self._draws) % 2**32, secrets.randbits(32), secrets.randbits(32)], np.uint32)

    def _launch(self, frame: Frame, feed: Mapping[str, Data | Array]) -> list[Faults]:
        faults = inherited_faults(feed.values())
        if self._messages:
            faults.append(Faults(self.link, self._messages))
            for number in range(len(self._messages)):
                self._bind(("fault", number), faults[-1].buffer, 4 * number)
        queue, enqueue = self.link.queue, cl.enqueue_nd_range_kernel
        for launch in frame.launches:
            enqueue(queue, *launch)
        return faults

    def _enter(self, frame: Frame) -> None:
        check_process()
        if frame is self._frame:
            return
        self._frame = None
        needs = frame.values[: len(self._needs)]
        if self._capacities is None or any(map(operator.gt, needs, self._capacities)):
            self._make_room(needs)
        for number, row in enumerate(frame.sizes):  # a fill takes its pattern at once, so nothing has to wait for it
            cl.enqueue_fill_buffer(self.link.queue, self._sizes, row, number * _PATTERN, _PATTERN)
        self._frame = frame

    def _make_room(self, needs: list[int]) -> None:
        """Every tensor that varies gets its headroom now, or each would come back here in a call of its own."""
        old, self._capacities = self._capacities or [0] * len(needs), None
        capacities = [
            self._grown(need, have) if isinstance(size, Expr) else need
            for size, need, have in zip(self._needs, needs, old, strict=True)
        ]
        sizes = [capacities[number] for number in self._scratch]
        places, arenas = plan_memory(self.plan.scratch, sizes, self.link.allocation_bytes)
        self._bound = {key: buffer for key, buffer in self._bound.items() if key[0] != "scratch"}
        buffers = [self.link.allocate(size) for size in arenas]
        for number, place in enumerate(places):
            self._bind(("scratch", number), buffers[place.arena], place.offset)
        self._capacities, self.arena_bytes = capacities, sum(arenas)

    def _grown(self, need: int, have: int) -> int:
        room = max(int(need * _GROWTH) if have else need, _LEAST_ROOM)
        return max(need, have, min(room, self.link.allocation_bytes))

    def _allocate_results(self, sizes: list[int]) -> list[cl.Buffer]:
        """Sizes that vary are rounded up by at most a quarter, so that the pool serves them while they creep."""
        pool = self._pool
        if self.plan.sizes:
            if pool.managed_bytes - pool.active_bytes > 4 * sum(sizes) + _LEAST_ROOM:
                pool.free_held()
            limit = self.link.allocation_bytes
            sizes = [max(size, min(size | (1 << size.bit_length()) - 1 >> 3, limit)) for size in sizes]
        return [self.link.allocate(size, pool=pool) for size in sizes]

    def _stage(self, key: tuple[str, int], size: int) -> cl.Buffer:
        """Our own buffer for a host array, bound."""
        buffer = self._staging.get(key)
        if buffer is None or buffer.size < size:
            buffer = self._staging[key] = self.link.allocate(self._grown(size, buffer.size) if buffer else size)
        if self._bound.get(key) is not buffer:
            self._bind(key, buffer)
        return buffer

    def _lend(self, key: tuple[str, int], buffer: cl.Buffer) -> None:
        """Bind the caller's buffer for one call, without keeping it alive."""
        self._bind(key, buffer)
        self._bound[key] = None

    def _bind(self, key: tuple[str, int], buffer: cl.Buffer, offset: int = 0) -> None:
        has_moved = self._offsets.pop(key, None) != offset
        for kernel, position, item_bytes in self._readers.get(key, ()):
            kernel.set_arg(position, buffer)
            if has_moved:  # `set_arg` would get here too, but by way of two C++ exceptions, which take 10 µs
                kernel._set_arg_buf(position + 1, _UINT32(offset // item_bytes))  # type: ignore[attr-defined]
        self._bound[key], self._offsets[key] = buffer, offset

    def _number_sizes(self, plan: Plan) -> None:
        """Give each distinct size its place in `Frame.values`, those of the intermediate tensors first."""
        places: dict[str, int] = {}
        distinct: list[Dim] = []

        def numbered(sizes: Iterable[Dim]) -> list[int]:
            numbers = []
            for size in sizes:
                numbers.append(places.setdefault(str(size), len(distinct)))  # by text, since `==` would add a guard
                if numbers[-1] == len(distinct):
                    distinct.append(size)
            return numbers

        self._scratch = numbered(tensor.size for tensor in plan.scratch)
        self._needs = list(distinct)
        self._shapes = [numbered(spec.shape) for spec in plan.outputs.values()]
        ranges: dict[tuple[int, int, int], int] = {}  # the groups, the most of them to launch, and their size
        self._range = [
            ranges.setdefault((groups, self._shares if x.elastic else sys.maxsize, x.group_size), len(ranges))
            for x, groups in zip(plan.launches, numbered(x.groups for x in plan.launches), strict=True)
        ]
        self._ranges, self._group = list(ranges), [(x.group_size, 1) for x in plan.launches]
        self._loops: list[tuple[int | None, range]] = []
        for loop, run in groupby(range(len(plan.launches)), lambda place: plan.launches[place].loop):
            body = list(run)
            self._loops.append((numbered([loop[1]])[0] if loop else None, range(body[0], body[-1] + 1)))
        self._evaluate = evaluator(distinct)

    def _create_kernels(self, plan: Plan) -> None:
        self._programs, self.kernels_built = build(self.link, plan.prelude, plan.kernels)
        for launch in plan.launches:
            kernel = cl.Kernel(self._programs[launch.kernel], launch.kernel)
            allowed = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.link.handle)
            if allowed < launch.group_size:
                raise GroupTooLarge(launch.group_size)
            self._kernels.append(kernel)
            for position, (space, number, item_bytes) in enumerate(launch.operands):
                self._readers.setdefault((space, number), []).append((kernel, 2 * position, item_bytes))

    def _upload(self, data: Data, weights: Weights) -> Weight:
        key = data.dtype.str, hashlib.sha256(as_bytes(data).data).digest()
        weight = weights.get(key)
        if weight is None:
            weight = weights[key] = Weight(data, self.link.allocate(data.nbytes, data))
        return weight
