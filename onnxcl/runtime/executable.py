"""A plan bound to a device. A steady call uploads, enqueues a flat list of launches, reads back, and waits once."""

import math
import operator
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias
from weakref import finalize, ref

import numpy as np

from onnxcl.errors import InputError
from onnxcl.graph.dims import Expr
from onnxcl.graph.dtypes import INT32, Data
from onnxcl.graph.primitives import ENTROPY
from onnxcl.plan.plan import COUNTER_WORDS, Launch, Plan
from onnxcl.runtime.array import Array, Faults, Memory, buffer_of, inherited_faults, surrender, to_device
from onnxcl.runtime.entropy import numbered_keys
from onnxcl.runtime.frames import Frame, Framer
from onnxcl.runtime.opencl.context import Context, as_bytes, await_all
from onnxcl.runtime.opencl.driver import Buffer, Kernel, MemoryPool, OutOfMemory, driver_errors
from onnxcl.runtime.opencl.kernel_objects import Argument, largest_group, new_kernel, private_bytes, set_arguments
from onnxcl.runtime.opencl.program import Binary, binaries_of, build
from onnxcl.runtime.opencl.stopwatch import time_launches
from onnxcl.runtime.plan_memory import plan_memory
from onnxcl.runtime.result_pool import ResultPool
from onnxcl.runtime.weights import Weight, Weights, upload
from onnxcl.storage.container import aligned_bytes

PER_CALL = ("input", "output", "fault")  # the spaces whose buffers belong to one call
_GROWTH = 1.5  # headroom once a buffer has proved too small, so that a size that creeps up seldom binds again
_LEAST_ROOM = 2**16  # bytes, for a tensor whose size varies: small ones would outgrow any headroom every few calls
_WORTH_WRAPPING = 2**19  # bytes: a smaller array is copied in less time than a buffer takes to make and bind

Blame: TypeAlias = Callable[[tuple[int, ...]], str]  # the message for a bad index in these ONNX nodes


class GroupTooLarge(Exception):
    """A built kernel allows fewer work-items in a group than its device does."""

    def __init__(self, size: int) -> None:
        self.size = size


class Binding(NamedTuple):
    """What an `Operand` is bound to. Training binds some apart for even and for odd steps."""

    space: str
    number: int = 0
    parity: int = 0


class FastPath(NamedTuple):
    """The shared memory that a small call's tensors were bound to, so that the next such call only fills it."""

    frame: Frame
    inputs: list[tuple[str, Data]]
    outputs: list[tuple[str, Data]]


class Executable:
    def __init__(
        self,
        plan: Plan,
        context: Context,
        threads: int | None,
        weights: Weights,
        blame: Blame,
        draws: Iterator[int] | None = None,
        digests: Sequence[str] = (),
        binaries: Sequence[Binary] = (),
    ) -> None:
        """`draws` comes from `numbered_keys`, for random operators. A session's plans share it, so that none repeats.

        A plan that was stored brings its weights' `digests`.
        """
        self.context, self.kernels_built, self.arena_bytes = context, 0, 0
        self._messages = [blame(origin) for origin in plan.faults]
        self._clear_flags: list[Buffer] = []
        self._host_flags: tuple[Data, Buffer] | None = None  # for calls that are waited for, on shared memory
        self._lock = threading.RLock()  # setting a kernel's arguments is not thread-safe
        self._running = driver_errors("running the model", self._shed)
        self._kernels: list[Kernel] = []
        self._readers: dict[Binding, list[Argument]] = {}
        self._staging: dict[Binding, Buffer] = {}
        self._bound: dict[Binding, Buffer | None] = {}  # setting an argument does not keep its buffer alive
        self._shared: dict[Binding, tuple[Data, Buffer]] = {}  # staging that the host reads and writes
        self._caches: dict[Binding, ref[Memory]] = {}  # what the inputs that are written in place are bound to
        self._offsets: dict[Binding, int] = {}
        self._capacities: list[int] | None = None  # bytes, for each of the framer's `needs`
        self._frame: Frame | None = None
        self._fast_path: FastPath | None = None  # until anything is bound again
        self._draws = draws or numbered_keys()
        self._framer = Framer(plan, context.handle.max_compute_units, threads)
        self._pool = context.new_pool()  # results that the caller has dropped, for later calls of about their size
        self._results = ResultPool(context)
        self._weights: list[Weight] = []
        self._arenas: list[Buffer] = []
        self._retire = finalize(self, _retire, context, self._pool, self._weights, self._arenas, self._shared)
        with driver_errors("preparing kernels"):
            self._programs, self.kernels_built = build(context, plan.prelude, plan.kernels, binaries, threads)
            self._create_kernels(plan)
            for number, data in enumerate(plan.weights):
                self._weights.append(upload(context, data, digests[number] if digests else None, weights))
                self._bind(Binding("weight", number), self._weights[-1].buffer)
            self._bind(Binding("sizes"), context.allocate(8 * len(plan.sizes)))
            if Binding("counters") in self._readers:
                self._bind(Binding("counters"), context.allocate(4 * COUNTER_WORDS, np.zeros(COUNTER_WORDS, np.int32)))
        self.plan = replace(plan, weights=tuple(weight.outline for weight in self._weights))
        self.digests = tuple(weight.digest for weight in self._weights)
        self._dtypes = [spec.dtype for spec in plan.outputs.values()]
        self._written = {number: Binding("input", x.input) for number, x in plan.in_place.items()}
        self._only_read = sorted(set(range(len(plan.inputs))).difference(x.input for x in plan.in_place.values()))
        context.enrol(self)

    def read_weight(self, number: int) -> Data:
        """The bytes of one of the plan's weights."""
        with self._lock, driver_errors("reading a weight"):
            self.context.check()
            if (memory := self._weights[number].buffer.hostbuf) is not None:
                return np.asarray(memory)
            data = np.empty(self.plan.weights[number].nbytes, np.uint8)
            self.context.read(data, self._weights[number].buffer)
            return data

    def private_bytes(self) -> int:
        """The most that any of its kernels keeps outside registers, as the driver has it."""
        with driver_errors("asking about kernels"):
            return max(private_bytes(kernel, self.context.handle) for kernel in self._kernels)

    def binaries(self) -> list[Binary]:
        self.context.check()
        return binaries_of(self.context, self.plan.prelude, self._programs)

    def frame(self, sizes: Mapping[str, int]) -> Frame:
        return self._framer.frame(sizes, self._kernels, self.context.queue)

    def time(self, frame: Frame, feed: Mapping[str, Data | Array], repeats: int) -> list[float]:
        """The median seconds that each launch takes on the device, when the whole plan runs."""
        with self._lock, driver_errors("profiling the model"):
            self._run_by_copies(frame, feed)  # which leaves everything bound and uploaded
            seconds = time_launches(self.context, frame.launches, repeats)
        return np.bincount(frame.places, seconds, len(self._kernels)).tolist() if frame.places else []

    def run(self, frame: Frame, feed: Mapping[str, Data | Array]) -> dict[str, Data]:
        """Results on the host."""
        if not self.context.shares_memory:
            return self._run_by_copies(frame, feed)
        with self._lock, self._running:
            self._enter(frame)
            wrapped: list[Buffer] = []
            try:
                path = self._fast_path
                if path and path.frame is frame and Array not in map(type, feed.values()):
                    return self._run_fast_path(path, feed)
                return self._run_in_place(frame, feed, wrapped)
            except BaseException:
                self.context.queue.finish()  # kernels may still be using the memory of `wrapped`
                if self._host_flags is not None:
                    self._host_flags[0].fill(0)
                raise

    def _run_fast_path(self, path: FastPath, feed: Mapping[str, Any]) -> dict[str, Data]:
        for name, memory in path.inputs:
            memory[...] = feed[name]
        if (last := path.frame.launches.enqueue()) is not None:
            last.wait()
        self._check_host_flags()
        return {name: memory.copy() for name, memory in path.outputs}

    def _run_in_place(self, frame: Frame, feed: Mapping[str, Data | Array], wrapped: list[Buffer]) -> dict[str, Data]:
        """On a device that shares the host's memory, only kernels are enqueued, and large tensors are not copied."""
        context, path = self.context, FastPath(frame, [], [])
        for number, name in enumerate(self.plan.inputs):
            if isinstance(x := self._given(feed, name), Array):
                self._lend(Binding("input", number), buffer_of(x))
            elif x.nbytes >= _WORTH_WRAPPING and (found := context.around(x, self.plan.takes_loose_inputs)):
                wrapped.append(found[0])
                self._lend(Binding("input", number), *found)
            else:
                path.inputs.append(
                    (name, np.ndarray(x.shape, x.dtype, self._host_buffer(Binding("input", number), x.nbytes)))
                )
                path.inputs[-1][1][...] = x
        results = {}
        for number, name in enumerate(self.plan.outputs):
            shape, dtype = frame.shapes[number], self._dtypes[number]
            if _WORTH_WRAPPING <= (size := math.prod(shape) * dtype.itemsize) <= context.allocation_bytes:
                memory, buffer = self._results.take(number, size)
                wrapped.append(buffer)
                self._lend(Binding("output", number), buffer)
                results[name] = np.ndarray(shape, dtype, memory)
            else:
                results[name] = np.ndarray(shape, dtype, self._host_buffer(Binding("output", number), size))
                path.outputs.append((name, results[name]))
        if self._messages:
            if self._host_flags is None:
                words = aligned_bytes(4 * len(self._messages)).view(INT32)
                words.fill(0)
                self._host_flags = words, context.wrap(words)
            self._bind_flags(self._host_flags[1])
        if (last := frame.launches.enqueue()) is not None:
            last.wait()
        for flags in inherited_faults(feed.values()):
            flags.check()
        self._check_host_flags()
        if not (wrapped or ENTROPY in self.plan.inputs) and len(path.inputs) == len(self.plan.inputs):
            self._fast_path = path
        return results | {name: memory.copy() for name, memory in path.outputs}

    def _check_host_flags(self) -> None:
        if self._host_flags is not None and np.count_nonzero(flags := self._host_flags[0]):
            raise InputError(self._messages[flags.argmax()])

    def _run_by_copies(self, frame: Frame, feed: Mapping[str, Data | Array]) -> dict[str, Data]:
        queue = self.context.queue
        with self._lock, self._running:
            results = [np.empty(shape, dtype) for shape, dtype in zip(frame.shapes, self._dtypes, strict=True)]
            self._enter(frame)
            transfers = []  # dropping a transfer's event would wait for it
            for number, name in enumerate(self.plan.inputs):
                if isinstance(x := self._given(feed, name), Array):
                    self._lend(Binding("input", number), buffer_of(x))
                else:
                    transfers.append(self.context.upload(queue, self._stage(Binding("input", number), x.nbytes), x))
            buffers = [self._stage(Binding("output", number), result.nbytes) for number, result in enumerate(results)]
            faults = self._launch(frame, feed)
            for result, buffer in zip(results, buffers, strict=True):
                self.context.read(result, buffer)
            await_all(transfers)
            for flags in faults:
                flags.check()
        return dict(zip(self.plan.outputs, results, strict=True))

    def execute(self, frame: Frame, feed: Mapping[str, Data | Array], *, may_wait: bool = False) -> dict[str, Array]:
        """Results on the device, without waiting for them.

        A large host array is copied into a new buffer, which waits for nothing. But a new buffer is slow to touch, so
        with `may_wait` it goes into our own, once earlier work is done.
        """
        given = [feed[name] if name != ENTROPY else self._given(feed, name) for name in self.plan.inputs]
        context, in_place = self.context, self.plan.in_place
        with self._lock, self._running:
            self._enter(frame)
            fresh = [number for number in range(len(self._dtypes)) if number not in in_place]
            sizes = [math.prod(frame.shapes[number]) * self._dtypes[number].itemsize for number in fresh]
            memories: dict[int, Memory] = {}
            for number, size, buffer in zip(fresh, sizes, self._allocate_results(sizes), strict=True):
                memories[number] = Memory(context, buffer, size)
                self._lend(Binding("output", number), buffer)
            borrowed = [self._offer(number, given[number], may_wait) for number in self._only_read]
            for (number, key), room in zip(self._written.items(), frame.rooms, strict=True):
                x = given[key.number]
                memory = memories[number] = surrender(x if isinstance(x, Array) else to_device(x, context.device), room)
                # A cache comes back with every token, and is then still bound.
                if (earlier := self._caches.get(key)) is None or earlier() is not memory:
                    assert memory.buffer is not None
                    self._lend(key, memory.buffer)
                    self._caches[key] = ref(memory)
            faults = self._launch(frame, feed)
            context.queue.flush()
            del borrowed
        ordered = map(memories.__getitem__, range(len(memories)))
        return dict(
            zip(self.plan.outputs, map(Array, ordered, frame.shapes, self._dtypes, repeat(faults)), strict=True)
        )

    def _offer(self, number: int, x: Data | Array, may_wait: bool) -> Buffer:
        """Bind an input. The buffer must be kept until the launches are queued."""
        key, context = Binding("input", number), self.context
        if isinstance(x, Array):
            self._lend(key, buffer := buffer_of(x))
        elif x.nbytes <= _LEAST_ROOM:  # a new buffer would cost a GPU's driver more than the copy
            buffer = self._stage(key, x.nbytes)
            if x.size:
                context.post(buffer, as_bytes(x.copy()))
        elif may_wait:
            await_all([context.upload(context.queue, buffer := self._stage(key, x.nbytes), x)])
        else:
            self._lend(key, buffer := context.allocate(x.nbytes, x))
        return buffer

    def _given(self, feed: Mapping[str, Data | Array], name: str) -> Data | Array:
        if name != ENTROPY:
            return feed[name]
        return np.array(struct.unpack("<3I", next(self._draws).to_bytes(12, "little")), np.uint32)

    def _launch(self, frame: Frame, feed: Mapping[str, Data | Array]) -> list[Faults]:
        """Returns the flags to check afterwards."""
        faults = inherited_faults(feed.values())
        if self._messages:
            faults.append(Faults(self.context, self._messages, self._clear_flags))
            self._bind_flags(faults[-1].buffer)
        frame.launches.enqueue()
        return faults

    def _bind_flags(self, buffer: Buffer) -> None:
        for number in range(len(self._messages)):
            if self._bound.get(Binding("fault", number)) is not buffer:
                self._bind(Binding("fault", number), buffer, 4 * number)

    def _enter(self, frame: Frame) -> None:
        self.context.check()
        if frame is self._frame:
            return
        self._frame = None
        needs = frame.values[: len(self._framer.needs)]
        if self._capacities is None or any(map(operator.gt, needs, self._capacities)):
            self._make_room(needs)
        buffer = self._bound[Binding("sizes")]
        assert buffer is not None
        if frame.sizes.size:
            self.context.post(buffer, frame.sizes)
        self._frame = frame

    def _make_room(self, needs: list[int]) -> None:
        """Every tensor that varies gets its headroom now, or each would come back here in a call of its own."""
        old, self._capacities = self._capacities or [0] * len(needs), None
        capacities = [
            self._grown(need, have) if isinstance(size, Expr) else need
            for size, need, have in zip(self._framer.needs, needs, old, strict=True)
        ]
        sizes = [capacities[number] for number in self._framer.scratch]
        places, arenas = plan_memory(self.plan.scratch, sizes, self.context.allocation_bytes)
        self._bound = {key: buffer for key, buffer in self._bound.items() if key.space != "scratch"}
        _drop(self.context, self._arenas)
        try:
            self._arenas += self.context.allocate_all(arenas)
        except OutOfMemory:
            if not any(old):
                raise
            return self._make_room(needs)  # without headroom
        for number, place in enumerate(places):
            self._bind(Binding("scratch", number), self._arenas[place.arena], place.offset)
        self._capacities, self.arena_bytes = capacities, sum(arenas)

    def _shed(self) -> None:
        """Give back what calls have grown. A buffer that fails only when it is used would fail the smaller ones too."""
        self._bound = {key: x for key, x in self._bound.items() if key.space in ("weight", "sizes", "counters")}
        self._staging, self._capacities, self._frame, self._fast_path, self.arena_bytes = {}, None, None, None, 0
        _drop(self.context, self._arenas)
        self._shared.clear()
        self._results.clear()
        self._pool.free_held()

    def _grown(self, need: int, have: int) -> int:
        room = max(int(need * _GROWTH) if have else need, _LEAST_ROOM)
        return max(need, have, min(room, self.context.allocation_bytes))

    def _allocate_results(self, sizes: list[int]) -> list[Buffer]:
        """Sizes that vary are rounded up, so that the pool serves them while they creep."""
        pool = self._pool
        if self.plan.sizes:
            if pool.managed_bytes - pool.active_bytes > 4 * sum(sizes) + _LEAST_ROOM:
                pool.free_held()
            limit = self.context.allocation_bytes
            sizes = [max(size, min(_round_up_to_bucket(size), limit)) for size in sizes]
        return [self.context.allocate(size, pool=pool) for size in sizes]

    def _stage(self, key: Binding, size: int) -> Buffer:
        """Our own buffer for a host array, bound."""
        buffer = self._staging.get(key)
        if buffer is None or buffer.size < size:
            buffer = self._staging[key] = self.context.allocate(self._grown(size, buffer.size) if buffer else size)
        if self._bound.get(key) is not buffer:
            self._bind(key, buffer)
        return buffer

    def _host_buffer(self, key: Binding, size: int) -> Data:
        """Our own host memory of at least `size` bytes, bound. Whichever call uses it also waits for its kernels."""
        shared = self._shared.get(key)
        if shared is None or shared[0].size < size:
            self.context.check_size(size)
            memory = aligned_bytes(self._grown(size, shared[0].size) if shared else max(size, 1))
            shared = self._shared[key] = memory, self.context.wrap(memory)
        if self._bound.get(key) is not shared[1]:
            self._bind(key, shared[1])
        return shared[0]

    def _release(self) -> None:
        with self._lock:
            self._retire()
            self._clear_flags.clear()
            self._host_flags = None
            self._results.clear()
            self._staging, self._bound, self._fast_path = {}, {}, None

    def _lend(self, key: Binding, buffer: Buffer, offset: int = 0) -> None:
        """Bind the caller's buffer for one call, without keeping it alive."""
        self._bind(key, buffer, offset)
        self._bound[key] = None

    def _bind(self, key: Binding, buffer: Buffer, offset: int = 0) -> None:
        self._fast_path = None
        self._caches.pop(key, None)
        has_moved = self._offsets.pop(key, None) != offset
        set_arguments(self._readers.get(key, ()), buffer, offset if has_moved else None)
        self._bound[key], self._offsets[key] = buffer, offset

    def _create_kernels(self, plan: Plan) -> None:
        for launch in plan.launches:
            kernel = self._new_kernel(launch, 0)
            is_checked = self.context.traits.reports_group_limits
            if is_checked and largest_group(kernel, self.context.handle) < launch.group_size:
                raise GroupTooLarge(launch.group_size)
            self._kernels.append(kernel)

    def _new_kernel(self, launch: Launch, parity: int) -> Kernel:
        kernel = new_kernel(self._programs[launch.kernel], launch.kernel)
        for position, (space, number, item_bytes) in enumerate(launch.operands):
            key = Binding(space, number, parity if space in PER_CALL else 0)
            self._readers.setdefault(key, []).append(Argument(kernel, 2 * position, item_bytes))
        return kernel


def _round_up_to_bucket(size: int) -> int:
    """By at most a quarter, so that sizes with the same three highest bits come out equal."""
    step = 1 << max(size.bit_length() - 3, 0)
    return size // step * step + step - 1


def _drop(context: Context, buffers: list[Buffer]) -> None:
    """Those that lie in the host's memory must outlast the kernels that are still queued."""
    if any(buffer.hostbuf is not None for buffer in buffers):
        context.drain()
    buffers.clear()


def _retire(
    context: Context, pool: MemoryPool, weights: list[Weight], arenas: list[Buffer], shared: dict[Any, Any]
) -> None:
    pool.stop_holding()
    _drop(context, [weight.buffer for weight in weights])
    _drop(context, arenas)
    weights.clear()
    shared.clear()
