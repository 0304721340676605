"""Replaying a plan whose results are its own next inputs, as a training step's weights are.

A variable has two buffers: a step reads one and writes the other, so no kernel can see a half-updated weight. Each
launch has a kernel object for even steps and one for odd steps, so that trading the buffers binds nothing. A variable
whose update can wait for all its other readers needs no second buffer.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from onnxcl.errors import InputError
from onnxcl.graph.dtypes import INT32, Data
from onnxcl.graph.views import inverse
from onnxcl.plan.plan import Plan
from onnxcl.runtime.array import plain
from onnxcl.runtime.executable import PER_CALL, Binding, Blame, Executable
from onnxcl.runtime.frames import Frame
from onnxcl.runtime.opencl.context import Context, await_all
from onnxcl.runtime.opencl.driver import Buffer, Event, driver_errors
from onnxcl.runtime.opencl.launches import Launches
from onnxcl.runtime.weights import Weights


class Variable:
    """A tensor that stays on the device, stored with its axes in `order`."""

    def __init__(self, context: Context, value: Data, order: tuple[int, ...]) -> None:
        stored = plain(value.transpose(order))
        self._context, self.order, self.shape, self.dtype = context, order, stored.shape, stored.dtype
        self.buffers = [context.allocate(stored.nbytes, stored)]  # the current one, then any spare; reversed to trade
        context.enrol(self)

    @property
    def current(self) -> Buffer:
        if not (buffers := self.buffers[:1]):
            self._context.check()
        return buffers[0]

    @property
    def spare(self) -> Buffer:
        if len(buffers := self.buffers[:]) < 2:
            buffers.append(self._context.allocate(self.current.size))
            self.buffers[1:] = buffers[1:]
        return buffers[1]

    def _release(self) -> None:
        self.buffers.clear()

    def read(self) -> Data:
        self._context.check()
        stored = np.empty(self.shape, self.dtype)
        with driver_errors("reading a weight"):
            self._context.read(stored, self.current)
        return plain(stored.transpose(inverse(self.order)))

    def write(self, value: Data) -> None:
        self._context.check()
        with driver_errors("writing a weight"):
            self._context.write(self.current, plain(value.transpose(self.order)))


class Pending:
    """The results of a step that may still be running."""

    def __init__(self, fetch: Callable[[], tuple[dict[str, Data], str | None]]) -> None:
        self._fetch = fetch
        self._found: tuple[dict[str, Data], str | None] | None = None

    def result(self) -> dict[str, Data]:
        results, fault = self._found = self._found or self._fetch()
        if fault:
            raise InputError(fault)
        return results

    def settle(self) -> None:
        """Fetch them before their buffers are used again. A fault that nobody has heard of is raised here."""
        if self._found is None:
            self.result()


class Stepper(Executable):
    def __init__(
        self,
        plan: Plan,
        context: Context,
        weights: Weights,
        blame: Blame,
        variables: Mapping[str, Variable],
        updates: Mapping[str, str],
    ) -> None:
        """`variables` stand for some of the plan's inputs. `updates` names the variable that an output is for."""
        super().__init__(plan, context, None, weights, blame)
        self._variables = [(n, variables[name]) for n, name in enumerate(plan.inputs) if name in variables]
        written = [(n, name, variables[updates[name]]) for n, name in enumerate(plan.outputs) if name in updates]
        self._updates = [(n, x) for n, name, x in written if name not in plan.overwriting]
        self._overwritten = [(n, x) for n, name, x in written if name in plan.overwriting]
        self._fed = [(n, name) for n, name in enumerate(plan.inputs) if name not in variables]
        self._fetched = [(n, name) for n, name in enumerate(plan.outputs) if name not in updates]
        self._traded = [variable.buffers for _, variable in self._updates]
        self._pairs = [x.buffers for x in dict.fromkeys(x for _, x in (*self._variables, *self._updates))]
        self._as_bound: dict[int, list[list[Buffer]]] = {}  # those as they were when even and odd steps were bound
        self._parity = 0
        self._odd_launches: tuple[Frame, Launches] | None = None
        self._pending: dict[int, Pending] = {}
        with driver_errors("preparing kernels"):
            self._flags = [self._new_flags(parity) for parity in (0, 1)]

    def step(self, frame: Frame, feed: Mapping[str, Data]) -> Pending:
        """Upload `feed` while the step before this one runs, and return without waiting for either."""
        parity, queue = self._parity, self.context.queue
        self.context.check()  # before the lock too, which a fork may have left taken
        with self._lock, self._running:
            self.context.check()
            if parity in self._pending:
                self._pending[parity].settle()
            self._enter(frame)
            uploads = [
                self.context.upload(
                    self.context.transfers, self._stage(Binding("input", n, parity), feed[name].nbytes), feed[name]
                )
                for n, name in self._fed
            ]
            if self._as_bound.get(parity) != self._pairs:  # at first, and after another plan has traded some
                self._bind_variables(parity)
            results = {}
            for n, name in self._fetched:
                shape, dtype = frame.shapes[n], self.plan.outputs[name].dtype
                results[name] = (
                    np.empty(shape, dtype),
                    self._stage(Binding("output", n, parity), math.prod(shape) * dtype.itemsize),
                )
            await_all(uploads)
            done = (self._odd(frame) if parity == 1 else frame.launches).enqueue() or self.context.mark()
            queue.flush()
            for pair in self._traded:
                pair.reverse()
            self._parity = 1 - parity
            context, flags, messages = self.context, self._flags[parity], self._messages
            self._pending[parity] = Pending(lambda: _fetch(context, done, results, flags, messages))
            return self._pending[parity]

    def settle(self) -> None:
        """Wait for the steps in flight, and report what went wrong in them."""
        for parity in (self._parity, 1 - self._parity):
            if parity in self._pending:
                self._pending[parity].settle()

    def _release(self) -> None:
        with self._lock:
            super()._release()
            self._flags, self._pending, self._as_bound = [], {}, {}

    def _bind_variables(self, parity: int) -> None:
        self._as_bound.pop(parity, None)
        wanted = [(Binding("input", n, parity), variable.current) for n, variable in self._variables]
        wanted += [(Binding("output", n, parity), variable.spare) for n, variable in self._updates]
        wanted += [(Binding("output", n, parity), variable.current) for n, variable in self._overwritten]
        for key, buffer in wanted:
            if self._bound.get(key) is not buffer:
                self._bind(key, buffer)
        self._as_bound[parity] = [pair[:] for pair in self._pairs]

    def _odd(self, frame: Frame) -> Launches:
        if self._odd_launches is None or self._odd_launches[0] is not frame:
            pairs = zip(frame.places, frame.launches, strict=True)
            launches = [(self._odd_kernels[place], *launch[1:]) for place, launch in pairs]
            self._odd_launches = frame, Launches(self.context.queue, launches, frame.launches.cuts)
        return self._odd_launches[1]

    def _new_flags(self, parity: int) -> Buffer:
        zeros = np.zeros(len(self._messages), INT32)
        flags = self.context.allocate(zeros.nbytes, zeros)
        for number in range(len(zeros)):
            self._bind(Binding("fault", number, parity), flags, zeros.itemsize * number)
        return flags

    def _create_kernels(self, plan: Plan) -> None:
        super()._create_kernels(plan)
        self._odd_kernels = [
            self._new_kernel(launch, 1) if any(operand.space in PER_CALL for operand in launch.operands) else kernel
            for launch, kernel in zip(plan.launches, self._kernels, strict=True)
        ]


def _fetch(
    context: Context,
    done: Event,
    results: Mapping[str, tuple[Data, Buffer]],
    flags: Buffer,
    messages: list[str],
) -> tuple[dict[str, Data], str | None]:
    context.check()
    queue, raised = context.transfers, np.zeros(len(messages), INT32)
    with driver_errors("reading a result"):
        done.wait()
        for array, buffer in (*results.values(), (raised, flags)):
            context.read(array, buffer, queue)
        if raised.any():
            context.write(flags, np.zeros_like(raised), queue)
    return {name: array for name, (array, _) in results.items()}, messages[raised.argmax()] if raised.any() else None
