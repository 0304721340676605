"""Give each intermediate tensor a place in an arena, shared with those that are never alive at the same time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcl.plan.plan import Place, Scratch

ALIGNMENT = 256  # bytes: enough for the widest vector, and for a GPU's widest transaction
_ADDRESSABLE = 2**32 - ALIGNMENT  # bytes: offsets are passed in 32 bits


def plan_memory(scratch: Sequence[Scratch], sizes: Sequence[int], limit: int) -> tuple[list[Place], list[int]]:
    """The place of each tensor, given its size in bytes, and the size of each arena. Largest first, best fit.

    An arena stays within `limit` bytes, unless one tensor alone is larger.
    """
    limit = min(limit, _ADDRESSABLE)
    firsts, lasts = (np.array([tensor[field] for tensor in scratch], np.int64) for field in (1, 2))
    homes, starts, ends = np.full(len(scratch), -1), np.zeros_like(firsts), np.zeros_like(firsts)
    arenas: list[int] = []
    for number in sorted(range(len(scratch)), key=lambda number: -sizes[number]):
        size = -(-sizes[number] // ALIGNMENT) * ALIGNMENT
        alive = np.flatnonzero((firsts <= lasts[number]) & (lasts >= firsts[number]))
        arena, offset = len(arenas), 0
        for candidate in range(len(arenas)):
            taken = alive[homes[alive] == candidate]
            taken = taken[np.argsort(starts[taken])]
            gap_starts = np.concatenate([[0], np.maximum.accumulate(ends[taken])])
            gaps = np.concatenate([starts[taken], [limit]]) - gap_starts
            if (fitting := np.flatnonzero(gaps >= size)).size:
                arena, offset = candidate, int(gap_starts[fitting[np.argmin(gaps[fitting])]])
                break
        else:
            arenas.append(0)
        homes[number], starts[number], ends[number] = arena, offset, offset + size
        arenas[arena] = max(arenas[arena], offset + size)
    return [Place(int(arena), int(offset)) for arena, offset in zip(homes, starts, strict=True)], arenas
