"""Give each intermediate tensor a place in an arena, shared with those that are never alive at the same time."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence

from onnxcl.plan.plan import Place, Scratch

ALIGNMENT = 256  # bytes: enough for the widest vector, and for a GPU's widest transaction
_ADDRESSABLE = 2**32 - ALIGNMENT  # bytes: offsets are passed in 32 bits


def plan_memory(scratch: Sequence[Scratch], sizes: Sequence[int], limit: int) -> tuple[list[Place], list[int]]:
    """The place of each tensor, given its size in bytes, and the size of each arena. Largest first, best fit.

    An arena stays within `limit` bytes, unless one tensor alone is larger.
    """
    limit, leaves = min(limit, _ADDRESSABLE), 1 << max((x.last for x in scratch), default=0).bit_length()
    places, arenas = [Place(0, 0)] * len(scratch), list[_Arena]()
    for number in sorted(range(len(scratch)), key=lambda number: -sizes[number]):
        size, tensor = (sizes[number] + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT, scratch[number]
        birth = [(leaves + tensor.first) >> level for level in range(leaves.bit_length())]
        life = _spanning(leaves + tensor.first, leaves + tensor.last + 1)
        for home, arena in enumerate(arenas):
            if (offset := arena.best_gap(birth, life, size, limit)) is not None:
                places[number] = Place(home, offset)
                break
        else:
            places[number] = Place(len(arenas), 0)
            arenas.append(arena := _Arena())
        arena.take(birth, life, places[number].offset, size)
    return places, [arena.size for arena in arenas]


class _Arena:
    """Which bytes are taken when, by the nodes of a binary tree over the launches, so that a search is short.

    Two tensors are alive together if either is born in the other's life. A birth is a leaf with the nodes above it,
    and a life the fewest nodes that span it. Each node keeps the edges of the bytes taken, with neighbours merged.
    """

    def __init__(self) -> None:
        self.size = 0
        self._born, self._living = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)

    def best_gap(self, birth: list[int], life: list[int], size: int, limit: int) -> int | None:
        taken = [(limit, limit)]
        for edges in filter(None, (*map(self._living.get, birth), *map(self._born.get, life))):
            taken += zip(edges[::2], edges[1::2], strict=True)
        free, gaps = 0, []
        for start, end in sorted(taken):
            if start - free >= size:
                gaps.append((start - free, free))
            free = max(free, end)
        return min(gaps)[1] if gaps else None

    def take(self, birth: list[int], life: list[int], start: int, size: int) -> None:
        self.size = max(self.size, end := start + size)
        if size == 0:
            return
        for edges in (*(self._born[node] for node in birth), *(self._living[node] for node in life)):
            low, high = bisect_left(edges, start), bisect_right(edges, end)
            # An edge at an odd place falls within bytes that are taken already, and so merges with them.
            edges[low:high] = [edge for edge, place in ((start, low), (end, high)) if place % 2 == 0]


def _spanning(start: int, stop: int) -> list[int]:
    """The children of node n are 2n and 2n + 1."""
    nodes: list[int] = []
    while start < stop:
        if start % 2 == 1:
            nodes.append(start)
        if stop % 2 == 1:
            nodes.append(stop - 1)
        start, stop = (start + 1) // 2, stop // 2
    return nodes
