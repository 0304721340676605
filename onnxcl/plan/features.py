"""What a GPU may have beyond OpenCL 1.2. A driver's word is not enough: calibration checks each on the device."""

from typing import NamedTuple


class SubGroups(NamedTuple):
    size: int
    attribute: str = ""  # that holds a kernel to a size, which replaces its {}. Without one, kernels check theirs
    build_option: str = ""  # without which the driver's compiler does not know their functions
    is_always_demanded: bool = False  # also of kernels that use none


class Fragment(NamedTuple):
    """The elements of a matrix that one work-item holds for an instruction.

    `row` and `column` are C expressions of the work-item's `lane`, and of the element's number, which replaces {}.
    Both operands have the terms of the sum as their columns.
    """

    size: int
    row: str
    column: str
    run: int = 1  # how many elements in a row are neighbours along the sum


class MatrixInstruction(NamedTuple):
    """Adds the product of two small matrices of halves to one of floats. A row of data for `gpu/matrix.cl`."""

    name: str  # in tiles, and so in tuning results
    width: int  # the work-items that execute it together
    rows: int
    columns: int
    depth: int
    left: Fragment
    right: Fragment
    sums: Fragment
    call: str  # gives the new sums, from {left} and {right}, which are vectors of ushort, and {sums}
    bfloat16_call: str = ""  # the same for bfloat16, if it has that
    is_emulated: bool = False  # in plain C with the same fragments, which lets any device check their use


class DotInstruction(NamedTuple):
    """Adds the products of a word of integers and as many signed bytes to a word of sums, exactly.

    Its texts are C expressions on vectors of `lanes` uints, which are {left}, {right} and {sums}. Where the left
    integers are wider than bytes, the right ones have been widened too.
    """

    name: str
    left: str  # NumPy's name for the type of the integers on the left
    call: str
    lanes: int = 0  # 0 for any number
    declarations: str = ""
    flags: tuple[str, ...] = ()  # where a CPU lists its instruction sets, one of these must be among them
    # A quicker pair for codes below 16 on the left, and bytes on the right: one for up to 8 words, and one to finish.
    for_codes: tuple[str, str] | None = None


class Features(NamedTuple):
    sub_groups: SubGroups | None = None
    has_half: bool = False  # arithmetic on halves, which rounds to the nearest and overflows to infinity
    instruction: MatrixInstruction | None = None
