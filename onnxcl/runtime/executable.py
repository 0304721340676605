"""A plan bound to a device. A steady call uploads, enqueues a flat list of launches, reads back, and waits once."""

from __future__ import annotations

import hashlib
import math
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count, groupby
from weakref import WeakValueDictionary, finalize

import numpy as np

from onnxcl.compiler.plan_memory import plan_memory
from onnxcl.graph.dims import Dim, Expr, evaluate
from onnxcl.graph.dtypes import Data
from onnxcl.graph.primitives import ENTROPY
from onnxcl.plan.plan import Plan
from onnxcl.runtime.array import Array, Faults, buffer_of, inherited_faults
from onnxcl.runtime.device import Link, as_bytes, check_process
from onnxcl.runtime.driver import cl, driver_errors
from onnxcl.runtime.program import build

_GROWTH = 1.5  # headroom once a buffer has proved too small, so that a size that creeps up seldom binds again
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
    scratch: list[int]  # bytes
    sizes: Data


class Executable:
    def __init__(
        self, plan: Plan, device: Link, threads: int | None, weights: Weights, blame: Callable[[tuple[int, ...]], str]
    ) -> None:
        self.link, self.kernels_built, self.arena_bytes = device, 0, 0
        self._shares = threads or device.handle.max_compute_units * _SHARES_PER_CORE
        self._messages = [blame(origin) for origin in plan.faults]
        self._lock = threading.RLock()  # setting a kernel's arguments is not thread-safe
        self._kernels: list[cl.Kernel] = []
        self._readers: dict[tuple[str, int], list[tuple[cl.Kernel, int, int]]] = {}
        self._staging: dict[tuple[str, int], cl.Buffer] = {}
        self._bound: dict[tuple[str, int], cl.Buffer | None] = {}  # setting an argument does not keep its buffer alive
        self._capacities: list[int] | None = None
        self._frame: Frame | None = None
        self._draws = count()
        runs = groupby(range(len(plan.launches)), lambda place: plan.launches[place].loop)
        self._loops = [(loop, list(body)) for loop, body in runs]
        self._expressions = {size.key: size for size in plan.dims() if isinstance(size, Expr)}
        self._pool = device.new_pool()  # results that the caller has dropped, for the next call of the same sizes
        finalize(self, self._pool.stop_holding)
        with driver_errors("preparing kernels"):
            self._create_kernels(plan)
            self._weights = [self._upload(data, weights) for data in plan.weights]
            for number, weight in enumerate(self._weights):
                self._bind(("weight", number), weight.buffer)
            self._sizes = device.allocate(8 * len(plan.sizes))
            self._bind(("sizes", 0), self._sizes)
        self.plan = replace(plan, weights=tuple(weight.data for weight in self._weights))

    def frame(self, sizes: Mapping[str, int]) -> Frame:
        """A plan has many sizes but few distinct ones, so each is evaluated once and a new size costs little."""
        plan, launches, places = self.plan, list[Enqueued](), list[int]()
        known = {text: evaluate(size, sizes) for text, size in self._expressions.items()}

        def value(size: Dim) -> int:
            return size if isinstance(size, int) else known[size.key]

        for loop, body in self._loops:
            turn: list[Enqueued] = []
            for place in body:
                launch = plan.launches[place]
                groups = min(value(launch.groups), self._shares) if launch.elastic else value(launch.groups)
                assert groups > 0, "OpenCL 1.2 has no empty launches"
                turn.append((self._kernels[place], (groups * launch.group_size, 1), (launch.group_size, 1), None))
            turns = 1 if loop is None else value(loop[1])
            launches += turn if loop is None else [(*launch[:3], (0, n)) for n in range(turns) for launch in turn]
            places += body * turns
        return Frame(
            launches,
            places,
            [tuple(map(value, spec.shape)) for spec in plan.outputs.values()],
            [value(tensor.size) for tensor in plan.scratch],
            np.array([sizes[name] for name in plan.sizes], plan.size_dtype),
        )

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

    def execute(self, frame: Frame, feed: Mapping[str, Data | Array]) -> dict[str, Array]:
        """Results on the device, without waiting for them."""
        allocate = self.link.allocate
        given = [self._given(feed, name) for name in self.plan.inputs]
        inputs = [buffer_of(x) if isinstance(x, Array) else allocate(x.nbytes, x) for x in given]
        specs = list(zip(frame.shapes, (spec.dtype for spec in self.plan.outputs.values()), strict=True))
        with self._lock, driver_errors("running the model"):
            self._enter(frame)
            outputs = [allocate(math.prod(shape) * dtype.itemsize, pool=self._pool) for shape, dtype in specs]
            for space, buffers in (("input", inputs), ("output", outputs)):
                for number, buffer in enumerate(buffers):
                    self._lend((space, number), buffer)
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
        self._pool.free_held()
        old = self._capacities
        if old is None or any(need > have for need, have in zip(frame.scratch, old, strict=True)):
            self._capacities = None
            capacities = frame.scratch if old is None else list(map(self._grown, frame.scratch, old))
            places, arenas = plan_memory(self.plan.scratch, capacities, self.link.allocation_bytes)
            self._bound = {key: buffer for key, buffer in self._bound.items() if key[0] != "scratch"}
            buffers = [self.link.allocate(size) for size in arenas]
            for number, place in enumerate(places):
                self._bind(("scratch", number), buffers[place.arena], place.offset)
            self._capacities, self.arena_bytes = capacities, sum(arenas)
        for number, size in enumerate(frame.sizes):  # a fill takes its pattern at once, so nothing has to wait for it
            cl.enqueue_fill_buffer(self.link.queue, self._sizes, size, number * size.nbytes, size.nbytes)
        self._frame = frame

    def _grown(self, need: int, have: int) -> int:
        return have if need <= have else max(need, min(int(have * _GROWTH), self.link.allocation_bytes))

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
        for kernel, position, item_bytes in self._readers.get(key, ()):
            kernel.set_arg(position, buffer)
            kernel.set_arg(position + 1, np.uint32(offset // item_bytes))
        self._bound[key] = buffer

    def _create_kernels(self, plan: Plan) -> None:
        programs, self.kernels_built = build(self.link, plan.prelude, plan.kernels)
        for launch in plan.launches:
            kernel = cl.Kernel(programs[launch.kernel], launch.kernel)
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
