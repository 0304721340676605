"""What calibration asks of a device. This runs in a child process, since a driver may crash on what it only claims."""

import math
import timeit
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxcl.compiler import compile_graph
from onnxcl.errors import DeviceError
from onnxcl.graph.contractions import Contract
from onnxcl.graph.dims import Dim, Shape, recording, size_symbol
from onnxcl.graph.dtypes import FLOAT16, FLOAT32, Data, DType
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Input
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.tiles import PLAIN_UNITS, Precision, Problem, Tile
from onnxcl.plan.target import Target
from onnxcl.runtime.array import Array, to_device
from onnxcl.runtime.executable import Executable, GroupTooLarge
from onnxcl.runtime.opencl.context import Context, await_all, open_context
from onnxcl.runtime.opencl.device import devices
from onnxcl.runtime.opencl.launches import Launches
from onnxcl.runtime.opencl.stopwatch import time_launches
from onnxcl.runtime.weights import Weights

RUN, TAPS = 128, (1, 9)  # the terms of the timed products are those of a 1 × 1 and of a 3 × 3 convolution
_COLUMNS = 512
_RESULTS = 2**16  # for each core, in the products that keep it busy
_COPIED = 2**24  # floats, at most
_LAUNCHES = 100
_REPEATS = 3
_STORED = {"fp16": FLOAT16, "bf16": np.dtype(ml_dtypes.bfloat16)}

Name = tuple[str, str]  # of a platform and of its device


class Timing(NamedTuple):
    """Seconds, for each of `TAPS`."""

    alone: list[float]  # with one work-group on each core
    busy: list[float]
    groups: int  # on each busy core
    private_bytes: int


class Call(NamedTuple):
    """Launches that can be repeated for as long as this lives, and until their executable's next call."""

    executable: Executable
    launches: Launches
    result: Array


_copies: dict[int, Call] = {}  # by their size


class Pace(NamedTuple):
    launch: float  # seconds
    bytes_per_second: float


def converts_halves(name: Name, target: Target) -> bool:
    """Whether every half becomes the right float, and floats are rounded to the nearest half, also when denormal."""
    halves = np.arange(2**16).astype(np.uint16).view(FLOAT16)
    with np.errstate(all="ignore"):
        floats = halves.astype(FLOAT32) * np.float32(0.7)
        expected: dict[str, Data] = {"wide": halves.astype(FLOAT32), "narrow": floats.astype(FLOAT16)}
    outputs = {"wide": _input("a", halves).cast(FLOAT32), "narrow": _input("b", floats).cast(FLOAT16)}
    return gives(name, target, Graph(outputs), {"a": halves, "b": floats}, expected)


def reduces_in_sub_groups(name: Name, target: Target) -> bool:
    numbers = np.random.default_rng(0).integers(-99, 100, (5, 1024)).astype(FLOAT32)
    numbers[2, 77] = np.nan
    x = _input("x", numbers)
    expected = {"sum": numbers.sum(1), "peak": numbers.max(1)}
    return gives(name, target, Graph({"sum": x.sum(1), "peak": x.max(1)}), {"x": numbers}, expected)


def time_copies(name: Name, target: Target) -> Pace:
    context = _context(name)
    floats = _copied(context)
    large, small = _copy(context, target, floats), _copy(context, target, 4)
    series = Launches(context.queue, list(small.launches) * _LAUNCHES)
    launch = min(timeit.repeat(lambda: await_all([series.enqueue()]), number=1, repeat=7)) / _LAUNCHES
    # The host's part overlaps the device's work, unless all kernels are short.
    return Pace(max(launch / 2, _time(context, small)), 8 * floats / _time(context, large))


def try_tile(name: Name, target: Target, operands: Precision, tile: Tile) -> Timing | str:
    """Its times; or "refused" if the driver does not build or launch it, and "wrong" if its results are."""
    context, dtype = _context(name), _STORED.get(operands, FLOAT32)
    problem = Problem(1, _COLUMNS, _COLUMNS, TAPS[-1], RUN, operands)
    try:
        with recording():
            rows, taps, panels = (size_symbol(f"s{n}", seen) for n, seen in enumerate((_COLUMNS, TAPS[-1], 8)))
            left = Tensor.make(Input("a", (1, rows, taps, RUN), dtype))
            right = Tensor.make(Input("b", _packed(tile, taps, panels), dtype))
            graph = Graph({"y": Tensor.make(Contract(problem, tile, panels * tile.columns), left, right)})
            plan = compile_graph(graph, target, ("s0", "s1", "s2"))
        executable = Executable(plan, context, None, Weights(), str)
        if not _multiplies(executable, Contract(problem, tile, 2 * tile.columns), dtype):
            return "wrong"
        feed = dict.fromkeys("ab", _operands(context, target.cores, dtype))

        def seconds(rows: int, panels: int, before: Call | None) -> list[float]:
            calls = (_call(executable, {"s0": rows, "s1": taps, "s2": panels}, feed) for taps in TAPS)
            return [_time(context, call, before) for call in calls]

        busy = seconds(target.cores * _RESULTS // _COLUMNS, _COLUMNS // tile.columns, None)
        # A small layer waits for weights that no cache holds, so a copy empties the caches first.
        abreast = min(math.isqrt(target.cores), _COLUMNS // tile.columns)
        alone = seconds(target.cores // abreast * tile.rows, abreast, _copy(context, target, _copied(context)))
        return Timing(alone, busy, _RESULTS // (tile.rows * tile.columns), executable.private_bytes())
    except (DeviceError, GroupTooLarge):
        return "refused"


def _packed(tile: Tile, taps: Dim, panels: Dim) -> Shape:
    if tile.unit in PLAIN_UNITS:
        return (1, panels, taps, RUN, tile.columns)
    return (1, panels, taps * (RUN // tile.depth), tile.columns, tile.depth)


def _multiplies(executable: Executable, op: Contract, dtype: DType) -> bool:
    """Small whole numbers are exact in every precision, and so are they times a power of two."""
    random, rows = np.random.default_rng(0), 2 * op.tile.rows + 3
    a = random.integers(-4, 5, (1, rows, 2, RUN)).astype(FLOAT32)
    b = random.integers(-4, 5, tuple(map(int, _packed(op.tile, 2, 2)))).astype(FLOAT32)
    if op.tile.unit in PLAIN_UNITS:
        a[0, 0] *= 2.0**-22  # denormal as halves
        a[0, -1] *= 2.0**13  # whose sums overflow as halves
    frame = executable.frame({"s0": rows, "s1": 2, "s2": 2})
    return np.array_equal(executable.run(frame, {"a": a.astype(dtype), "b": b.astype(dtype)})["y"], op.evaluate(a, b))


def _call(executable: Executable, sizes: Mapping[str, int], feed: Mapping[str, Array]) -> Call:
    frame = executable.frame(sizes)
    return Call(executable, frame.launches, executable.execute(frame, feed)["y"].wait())


def _time(context: Context, call: Call, before: Call | None = None) -> float:
    """The shortest of a few, since only other work can disturb it."""
    earlier = list(before.launches) if before else []
    series = Launches(context.queue, [*earlier, *call.launches] * _REPEATS)
    seconds = time_launches(context, series, 1).reshape(_REPEATS, -1)
    return max(float(seconds[:, len(earlier) :].sum(1).min()), 1e-7)


def _copy(context: Context, target: Target, floats: int) -> Call:
    if floats not in _copies:
        graph = Graph({"y": -Tensor.make(Input("x", (floats,), FLOAT32))})
        executable = Executable(compile_graph(graph, target), context, None, Weights(), str)
        _copies[floats] = _call(executable, {}, {"x": _operands(context, target.cores, FLOAT32)})
    return _copies[floats]


def _copied(context: Context) -> int:
    return min(_COPIED, context.allocation_bytes // 32 * 4)


def gives(name: Name, target: Target, graph: Graph, feed: Mapping[str, Data], expected: Mapping[str, Data]) -> bool:
    try:
        executable = Executable(compile_graph(graph, target), _context(name), None, Weights(), str)
        results = executable.run(executable.frame({}), feed)
    except (DeviceError, GroupTooLarge):
        return False
    return all(np.array_equal(results[key], x, equal_nan=True) for key, x in expected.items())


def _input(name: str, like: Data) -> Tensor:
    return Tensor.make(Input(name, like.shape, like.dtype))


@cache
def _operands(context: Context, cores: int, dtype: DType) -> Array:
    """Enough random numbers for either side of any timed product, and for a copy that no small cache holds."""
    count = max(max(cores * _RESULTS // _COLUMNS, _COLUMNS) * RUN * TAPS[-1], _copied(context))
    some = np.random.default_rng(0).uniform(-1, 1, 2**16).astype(dtype)
    return to_device(np.tile(some, math.ceil(count / len(some))), context.device)


def _context(name: Name) -> Context:
    return open_context(next(device for device in devices() if (device.platform, device.name) == name))
