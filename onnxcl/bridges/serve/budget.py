"""The limit on the memory that unfinished uploads and unread replies hold."""

from onnxcl.bridges.serve.connection import SMALL_BYTES, Connection

_TINY_BYTES = 2**16  # always fit: a connection buffers as much anyway, so the limit on connections bounds them
_GUARANTEED_CLIENTS = 4  # always have room, so that one huge reply neither is refused nor shuts out the others
_EVICTION_LAG = 5  # seconds that a client may lag when another needs its room


class MemoryBudget:
    """Room for `count` bodies of `size` bytes, and as much again for small ones, so that those are not shut out."""

    def __init__(self, count: int, size: int) -> None:
        self.held_bytes = 0
        self._limit = count * size
        self._guaranteed = min(count, _GUARANTEED_CLIENTS)
        self._holders: set[Connection] = set()

    def claim(self, client: Connection, size: int) -> bool:
        """Lets a client hold `size` bytes in place of what it held. False if there is no room."""
        self.release(client)
        is_over_limit = size > _TINY_BYTES and self.held_bytes + size > self._limit
        if is_over_limit and not self._make_room(size):
            return False
        self._holders.add(client)
        self.held_bytes += size
        client.held_bytes = size
        return True

    def release(self, client: Connection) -> None:
        self._holders.discard(client)
        self.held_bytes -= client.held_bytes
        client.held_bytes = 0

    def _make_room(self, size: int) -> bool:
        """Drops stalled clients of the same budget, the slowest first. False if steady ones hold the room."""
        is_small = size <= SMALL_BYTES
        holders = [holder for holder in self._holders if (holder.held_bytes <= SMALL_BYTES) == is_small]
        holders.sort(key=lambda holder: holder.lag())
        excess = sum(holder.held_bytes for holder in holders) + size - self._limit
        while excess > 0 and len(holders) >= self._guaranteed:
            slowest = holders.pop()
            if slowest.lag() < _EVICTION_LAG:
                return False
            excess -= slowest.held_bytes
            self.release(slowest)
            slowest.drop()
        return True
