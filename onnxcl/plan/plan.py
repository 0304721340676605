"""A compiled graph: kernel sources, a flat list of launches, and the memory that they use."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from onnxcl.graph.dims import Dim
from onnxcl.graph.dtypes import Data, DType
from onnxcl.graph.primitives import Spec
from onnxcl.graph.tiles import Precision, Problem, Tile

SPLIT_TILES = 8192  # the most in a product whose work-groups split their sums, since each has a counter
COUNTER_WORDS = SPLIT_TILES + 64  # with a relay's two, in cache lines of their own


class Operand(NamedTuple):
    """A pair of kernel arguments: a buffer, and an offset into it in elements."""

    space: Literal["input", "output", "weight", "scratch", "fault", "sizes", "counters"]
    number: int  # its place in the plan's field of that name
    item_bytes: int


@dataclass(frozen=True)
class Launch:
    kernel: str
    operands: tuple[Operand, ...]
    groups: Dim
    group_size: int
    elastic: bool  # whether the kernel divides its work among however many work-items there are
    loop: tuple[int, Dim] | None  # which loop repeats it, along with its neighbours in that loop, and how often
    origin: tuple[int, ...]  # the ONNX nodes that it computes
    flops: Dim
    arithmetic: Precision  # of those: other than fp32 only on a matrix unit
    traffic: Dim  # bytes, counting each tensor that it touches once
    tiling: tuple[Problem, Tile] | None


class Scratch(NamedTuple):
    """An intermediate tensor, alive from one stage to another. Most launches are one stage."""

    size: Dim  # in bytes
    first: int
    last: int


class Place(NamedTuple):
    arena: int
    offset: int  # in bytes


class InPlace(NamedTuple):
    """An output that lies in the memory of an input, which has room for more positions along one axis."""

    input: int
    axis: int
    room: Dim


@dataclass(frozen=True)
class Plan:
    prelude: str
    kernels: dict[str, str]  # source by name
    launches: tuple[Launch, ...]
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    in_place: dict[int, InPlace]  # by the number of the output
    overwriting: frozenset[str]  # a step's outputs whose memory must hold the variable's present value
    weights: tuple[Data, ...]
    scratch: tuple[Scratch, ...]
    faults: tuple[tuple[int, ...], ...]  # for each flag that a bad index can set, the ONNX nodes to blame
    sizes: tuple[str, ...]  # the symbols whose values kernels read
    size_dtype: DType  # what those are stored as
    takes_loose_inputs: bool  # whether its kernels read inputs that are aligned to only 16 bytes
    pace: float | None  # operations a second, if the kernels may be launched in pieces
