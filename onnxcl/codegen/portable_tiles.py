"""The tiles that any GPU may be given, by family. Calibration times a selection in order, as far as its time allows."""

from onnxcl.graph.tiles import DIRECT, SUB_GROUP, Precision, Tile
from onnxcl.plan.features import MatrixInstruction
from onnxcl.plan.target import Target

_HALF_DEPTH = 16  # terms that are added up as halves
_LEAST_ITEMS, _MOST_ITEMS = 64, 256

# fmt: off
_SHAPES = (
    (128, 128, 8, 8), (128, 64, 8, 8), (64, 128, 8, 8), (64, 64, 8, 8), (128, 32, 8, 4), (64, 64, 8, 4),
    (128, 16, 4, 4), (64, 32, 4, 4), (32, 32, 4, 4), (16, 16, 4, 4),
)
# fmt: on
SMALL_SHAPES = ((64, 32, 8, 8), (64, 32, 8, 4), (32, 64, 4, 8), (32, 32, 8, 4), (32, 16, 4, 4))  # for small work-groups
_SPLIT_K_TILES = (
    Tile(64, 64, 32, 8, 4, split_k=2),
    Tile(64, 32, 32, 8, 4, split_k=4),
    Tile(64, 32, 32, 4, 4, split_k=2),
    Tile(32, 32, 32, 4, 4, split_k=4),
    Tile(32, 32, 64, 4, 4, split_k=4),
    Tile(32, 32, 64, 8, 4, split_k=8),
    Tile(16, 32, 64, 4, 4, split_k=8),
    Tile(16, 16, 64, 4, 4, split_k=16),
    Tile(16, 16, 128, 4, 4, split_k=16),
)
LAST_RESORT = Tile(4, 4, 4, 4, 4)  # one work-item, which any device allows
# All that go through local memory. Fitted costs rank them all, and tuning tries them all.
LOCAL_TILES = (
    *(Tile(*shape[:2], depth, *shape[2:]) for shape in (*_SHAPES, *SMALL_SHAPES) for depth in (8, 16)),
    *_SPLIT_K_TILES,
    LAST_RESORT,
)

_LOCAL = (
    Tile(64, 64, 16, 8, 4),
    Tile(32, 32, 32, 4, 4, split_k=4),
    Tile(128, 64, 16, 8, 8),
    Tile(64, 32, 8, 4, 4),
    Tile(16, 16, 64, 4, 4, split_k=16),
    Tile(64, 32, 32, 8, 4, split_k=4),
    Tile(128, 32, 8, 8, 4),
    Tile(32, 32, 16, 4, 4),
    Tile(128, 128, 8, 8, 8),
    Tile(16, 32, 64, 4, 4, split_k=8),
    Tile(64, 64, 32, 8, 4, split_k=2),
    Tile(128, 16, 8, 4, 4),
    Tile(64, 32, 16, 4, 4),
    Tile(32, 32, 64, 8, 4, split_k=8),
    Tile(64, 64, 16, 8, 8),
    Tile(64, 64, 8, 8, 4),
    Tile(64, 32, 32, 4, 4, split_k=2),
    Tile(128, 128, 16, 8, 8),
    Tile(128, 64, 8, 8, 8),
    Tile(32, 32, 64, 4, 4, split_k=4),
    Tile(16, 16, 128, 4, 4, split_k=16),
)
_LOCAL_HALVES = (Tile(64, 64, _HALF_DEPTH, 8, 4), Tile(64, 32, _HALF_DEPTH, 4, 4), Tile(128, 64, _HALF_DEPTH, 8, 4))
_DIRECT = tuple(
    Tile(rows, columns, 4, down, across, unit=DIRECT)
    for rows, columns, down, across in (
        (32, 64, 4, 8),
        (32, 32, 4, 4),
        (64, 32, 4, 8),
        (64, 16, 4, 4),
        (16, 32, 2, 4),
        (8, 32, 1, 4),
    )
)
_MATRIX_SHAPES = ((64, 64), (128, 64), (64, 32), (32, 32), (128, 128))
_MATRIX_PARTS = ((32, 64), (32, 32), (16, 32), (16, 16))
_MATRIX_DEPTH, _MATRIX_SUMS = 32, 32


def portable_tiles(operands: Precision, target: Target) -> list[Tile]:
    """Those that the device's features and limits allow."""
    sub_groups, has_half, instruction = target.features
    without_local = [*_DIRECT, *(_sub_group_tiles(sub_groups.size) if sub_groups else ())]
    tiles = [*_LOCAL, *without_local] if operands == "fp32" else []
    if instruction is not None and (operands == "fp16" or (operands == "bf16" and instruction.bfloat16_call)):
        tiles += _matrix_tiles(instruction, target)
    if operands == "fp16" and has_half:
        # Sums in halves take registers beside those in floats.
        small = [tile for tile in without_local if 16 <= _sums(tile, target) <= target.gpu_costs.most_sums // 2]
        tiles += [*_LOCAL_HALVES, *(tile._replace(depth=_HALF_DEPTH) for tile in small)]
    return [tile for tile in tiles if target.fits(tile) and _sums(tile, target) <= target.gpu_costs.most_sums]


def _sums(tile: Tile, target: Target) -> int:
    """Of one work-item."""
    return tile.rows * tile.columns * tile.split_k // target.work_items(tile)


def _sub_group_tiles(size: int) -> list[Tile]:
    """A sub-group lies across the tile."""
    down = max(_LEAST_ITEMS // size, 1)
    return [Tile(down * rows, 4 * size, 4, rows, 4, unit=SUB_GROUP) for rows in (8, 4)]


def _matrix_tiles(instruction: MatrixInstruction, target: Target) -> list[Tile]:
    """For each shape, the largest part that leaves enough work-items to fetch the operands."""

    def suits(tile: Tile) -> bool:
        least = max(_LEAST_ITEMS, (tile.rows + tile.columns) * tile.depth // target.gpu_costs.most_sums)
        return least <= target.work_items(tile) <= _MOST_ITEMS and _sums(tile, target) <= _MATRIX_SUMS

    tiles: list[Tile] = []
    for rows, columns in _MATRIX_SHAPES:
        choices = [Tile(rows, columns, _MATRIX_DEPTH, *part, unit=instruction.name) for part in _MATRIX_PARTS]
        tiles += [tile for tile in choices if suits(tile)][:1]
    return tiles
