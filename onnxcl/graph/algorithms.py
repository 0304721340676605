"""Loops, running sums, sorting, scattering and random numbers, built from the primitives."""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.dims import Dim, bit_length, hint, product, proven
from onnxcl.graph.dtypes import FLOAT32, INT32, INT64
from onnxcl.graph.node import current_scope
from onnxcl.graph.primitives import ENTROPY, Input, Iota, Reduce
from onnxcl.graph.recurrence import Carried, Iteration, Next, Outcome, Start
from onnxcl.graph.searches import Latest, Merge, Scatter
from onnxcl.graph.tensor import Tensor, constant, full, iota, where

UINT32 = np.dtype("uint32")
_FEW_PLACES = 2**20  # up to here, one work-group scatters faster than the whole device sorts
_BLOCK = 32  # elements of a running sum that are added up directly
_THREEFRY_ROUNDS, _THREEFRY_PARITY = 13, 0x1BD11BDA
_THREEFRY_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)

loop_number = count().__next__  # unique in the process, since a graph may grow in more than one scope


class Loop:
    """Builds a counted loop. Each value that it carries or stacks is known by its index in `outcomes()`."""

    def __init__(self, iterations: Dim) -> None:
        self.number, self.iterations = loop_number(), iterations
        self.iteration = Tensor.make(Iteration(loop=self.number, iterations=iterations))
        self._slots: list[dict[str, Any]] = []
        self._starts: list[Tensor] = []
        self._nexts: dict[int, Tensor] = {}

    def carry(self, initial: Tensor, *, kept: bool = False) -> tuple[int, Tensor]:
        """Add a loop-carried value. Returns its index, and the value at the start of an iteration."""
        index = len(self._slots)
        slot: dict[str, Any] = {"loop": self.number, "iterations": self.iterations, "number": index, "kept": kept}
        self._slots.append(slot)
        self._starts.append(Tensor.make(Start(**slot), initial))
        return index, Tensor.make(Carried(**slot), self._starts[index])

    def advance(self, index: int, value: Tensor) -> None:
        """Set what a carried value becomes at the end of an iteration."""
        self._nexts[index] = Tensor.make(Next(**self._slots[index]), value.reshape(self._starts[index].shape))

    def stack(self, value: Tensor) -> int:
        """Keep `value` from every iteration. Returns the index of the stack."""
        index, _ = self.carry(full(value.shape, 0, value.dtype), kept=True)
        self.advance(index, value)
        return index

    def outcomes(self) -> list[Tensor]:
        nexts = [self._nexts[index] for index in range(len(self._slots))]
        return [Tensor.make(Outcome(**slot), *nexts, *self._starts) for slot in self._slots]


def scan(
    step: Callable[[Tensor, list[Tensor]], Sequence[Tensor]],
    initial: Sequence[Tensor],
    iterations: Dim,
    keep: Container[int] = (),
) -> list[Tensor]:
    """Apply `step(iteration, values)`, which keeps the values' shapes and types, `iterations` times.

    Returns the last values, except that those whose index is in `keep` are stacked, with one entry after each
    iteration. `iteration` is an int32 scalar. Loops do not nest.
    """
    results = [full((iterations, *x.shape), 0, x.dtype) if n in keep else x for n, x in enumerate(initial)]
    nonempty = [n for n, x in enumerate(initial) if 0 not in x.shape]
    if iterations == 0 or not nonempty:
        return results
    loop = Loop(iterations)
    carried = {n: loop.carry(initial[n], kept=n in keep)[1] for n in nonempty}
    after = step(loop.iteration, [carried.get(n, x) for n, x in enumerate(initial)])
    if [x.spec for x in after] != [x.spec for x in initial]:
        raise ModelError(f"a loop changes {list(initial)} into {list(after)}")
    for index, n in enumerate(nonempty):
        loop.advance(index, after[n])
    for n, outcome in zip(nonempty, loop.outcomes(), strict=True):
        results[n] = outcome
    return results


def cumulative(function: str, x: Tensor, axis: int, *, exclusive: bool = False, levels: int = 3) -> Tensor:
    """The running "add", "mul", "max" or "min" along an axis: directly within blocks, then over the blocks' totals.

    A symbolic length gets that many `levels` of blocks whatever it is now, so that one plan serves up to a million.
    """
    neutral = Reduce(function, ()).from_nothing(x.dtype)
    line = x.widen().move_axis(axis, -1)
    *rows, length = line.shape
    if proven(_BLOCK - length) or (levels <= 0 and length <= _BLOCK):
        position = iota(length, INT32)
        before = position < position.reshape((length, 1)) if exclusive else position <= position.reshape((length, 1))
        result = where(before, line.reshape((*rows, 1, length)), neutral).reduce(function, -1)
    else:
        padded = line.pad_to_multiple(-1, _BLOCK, neutral)
        blocks = padded.reshape((*rows, padded.shape[-1] // _BLOCK, _BLOCK))
        totals = blocks.reduce(function, -1, keepdims=True)
        earlier = cumulative(function, totals, -2, exclusive=True, levels=levels - 1)
        result = earlier.map(function, cumulative(function, blocks, -1, exclusive=exclusive))
        result = result.reshape(padded.shape).slice(-1, 0, length)
    return result.move_axis(-1, axis).cast(x.dtype)


def sort(x: Tensor, axis: int, *, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The values in order, and their int64 places in `x`. A stable merge sort; NaN is greater than any number."""
    line = x.move_axis(axis, -1)
    if 0 in x.shape:
        return x, full(x.shape, 0, INT64)
    length = line.shape[-1]
    keys = line.reshape((product(line.shape[:-1]), length))
    row = iota(keys.shape[0], INT32).reshape((keys.shape[0], 1))

    def merge(iteration: Tensor, values: list[Tensor]) -> list[Tensor]:
        source = Tensor.make(Merge(descending), values[0], constant(1, INT32).map("shift_left", iteration))
        return [value.gather(0, row, source) for value in values]

    if length > 2**30:
        raise UnsupportedError("it sorts more than 2³⁰ values")
    _, order = scan(merge, [keys, iota(length, INT32).broadcast_to(keys.shape)], bit_length(length - 1))
    keys = keys.gather(0, row, order)  # not those from the loop, so that a gradient need not go through it
    return keys.reshape(line.shape).move_axis(-1, axis), order.cast(INT64).reshape(line.shape).move_axis(-1, axis)


def scatter(x: Tensor, indices: Sequence[Tensor], updates: Tensor, function: str | None = None) -> Tensor:
    """`x[i, j, …] = updates`, or those folded in with "add", "mul", "max" or "min", in the order of the updates.

    The indices broadcast together and stand for the first axes. As in a gather, a negative one counts from the
    end, and one out of range is an InputError.
    """
    if updates.size == 0:
        return x
    table = iota(product(x.shape[: len(indices)])).reshape(x.shape[: len(indices)])
    places = table.gather(0, *indices)
    if updates.shape != (*places.shape, *x.shape[len(indices) :]):
        raise ModelError(f"updates of shape {updates.shape} do not fit {places.shape} places in shape {x.shape}")
    width = product(x.shape[len(indices) :])
    # The greatest of ascending numbers is the last, which is how an export inverts indices.
    last_wins = function is None or (function == "max" and _ascends(updates))
    if last_wins and hint(table.size + places.size) <= _FEW_PLACES and places.size < 2**31:
        source = Tensor.make(Latest(table.size), places.reshape([places.size]))
        old, new = x.reshape((table.size, width)), updates.reshape((places.size, width)).gather(0, source.maximum(0))
        return where(source.reshape((table.size, 1)) < 0, old, old.maximum(new) if function else new).reshape(x.shape)
    rows, order = sort(places.reshape([places.size]), 0)
    ordered = updates.reshape((places.size, width)).gather(0, order)
    return Tensor.make(Scatter(function), x.reshape((table.size, width)), rows, ordered).reshape(x.shape)


def _ascends(x: Tensor) -> bool:
    return isinstance(x.op, Iota) or (x.rank == 1 and x.value is not None and bool((x.value[1:] >= x.value[:-1]).all()))


def random_bits(shape: Iterable[Dim], seed: float | None = None) -> Tensor:
    """uint32 values that are fresh in every call. With a seed, a new session's calls give the same values again.

    The generator is Threefry-2x32 with 13 rounds (Salmon et al., 2011), on each element's number.
    """
    shape = tuple(shape)
    if product(shape) > 2**32:
        raise UnsupportedError("it draws more than 2³² random numbers")
    entropy = Tensor.make(Input(ENTROPY, (3,), UINT32))
    calls, *fresh = (entropy.slice(0, n, 1).reshape(()) for n in range(3))
    keys = fresh if seed is None else [constant(seed, FLOAT32).bitcast(UINT32), calls]
    keys.append(keys[0].map("xor", keys[1]).map("xor", _THREEFRY_PARITY))
    stream = len(current_scope().nodes)  # so that two draws differ
    a, b = iota(product(shape), UINT32) + keys[0], keys[1] + stream
    for number in range(_THREEFRY_ROUNDS):
        a = a + b
        b = b.map("rotate", _THREEFRY_ROTATIONS[number % 8]).map("xor", a)
        if number % 4 == 3:  # the keys are injected after every fourth round
            step = number // 4 + 1
            a, b = a + keys[step % 3], b + keys[(step + 1) % 3] + step
    return b.reshape(shape)
