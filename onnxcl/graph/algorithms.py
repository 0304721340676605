"""Loops, running sums, sorting, scattering and random numbers, built from the primitives."""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.dims import Dim, product, proven
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, element, is_float
from onnxcl.graph.node import current_scope
from onnxcl.graph.primitives import ENTROPY, Input, Reduce
from onnxcl.graph.recurrence import Carried, Iteration, Next, Outcome, Start
from onnxcl.graph.searches import RunningSum, Scatter, Sort
from onnxcl.graph.tensor import Tensor, constant, full, iota, where

UINT32, UINT64 = np.dtype("uint32"), np.dtype("uint64")
MOST_SORTED = 2**30  # values along an axis, whose positions are int32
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


def cumulative(function: str, x: Tensor, axis: int, *, exclusive: bool = False) -> Tensor:
    """The running "add", "mul", "max" or "min" along an axis."""
    if function != "add":
        return in_blocks(function, x, axis, exclusive=exclusive)
    axis = x.axis(axis)
    lines = x.widen().reshape((product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])))
    return Tensor.make(RunningSum(exclusive), lines).reshape(x.shape).cast(x.dtype)


def in_blocks(function: str, x: Tensor, axis: int, *, exclusive: bool = False, levels: int = 3) -> Tensor:
    """`cumulative` by reductions alone: directly within blocks, then over the blocks' totals.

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
        earlier = in_blocks(function, totals, -2, exclusive=True, levels=levels - 1)
        result = earlier.map(function, in_blocks(function, blocks, -1, exclusive=exclusive))
        result = result.reshape(padded.shape).slice(-1, 0, length)
    return result.move_axis(-1, axis).cast(x.dtype)


def sort(x: Tensor, axis: int, *, descending: bool = False, count: Dim | None = None) -> tuple[Tensor, Tensor]:
    """The values in order, or the first `count` of them, and their int64 places in `x`.

    Equal values keep their order. NaN is greater than any number.
    """
    line = x.move_axis(axis, -1)
    *rows, length = line.shape
    shape = (*rows, length if count is None else count)
    if 0 in shape:
        return full(shape, 0, x.dtype).move_axis(-1, axis), full(shape, 0, INT64).move_axis(-1, axis)
    values = line.reshape((product(rows), length))
    order = Tensor.make(Sort(shape[-1]), sort_keys(values, descending=descending))
    values = values.gather(0, iota(product(rows), INT32).reshape((product(rows), 1)), order)
    return values.reshape(shape).move_axis(-1, axis), order.cast(INT64).reshape(shape).move_axis(-1, axis)


def sort_keys(x: Tensor, *, descending: bool = False) -> Tensor:
    """Unsigned integers that ascend in the order wanted along the last axis. No float's has every bit set."""
    if x.shape[-1] > MOST_SORTED:
        raise UnsupportedError("it sorts more than 2³⁰ values")
    signed, unsigned = (INT64, UINT64) if x.dtype.itemsize == 8 else (INT32, UINT32)
    greatest = np.iinfo(signed).max
    if is_float(x.dtype):
        wide = FLOAT64 if signed == INT64 else FLOAT32
        bits = x.cast(wide).bitcast(signed)
        size = bits & greatest
        x = where(size > int(np.array(np.inf, wide).view(signed)), greatest, where(bits < 0, -size, size))
    if element(x.dtype).kind == "signed":
        x = x.cast(signed).map("xor", -greatest - 1).bitcast(unsigned)
    return ~x.cast(unsigned) if descending else x.cast(unsigned)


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
    if places.size > MOST_SORTED:
        raise UnsupportedError("it scatters to more than 2³⁰ places")
    width = product(x.shape[len(indices) :])
    parts = x.reshape((table.size, width)), places.reshape([places.size]), updates.reshape((places.size, width))
    return Tensor.make(Scatter(function), *parts).reshape(x.shape)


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
