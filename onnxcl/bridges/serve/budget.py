"""The limit on the memory that unfinished uploads and unread replies hold."""

from __future__ import annotations

import contextlib

SMALL_BYTES = 2**20
_TINY_BYTES = 2**16  # which a connection buffers anyway, so that the limit on connections bounds them
_FEW = 4  # clients that always have room, so that one huge reply neither is refused nor shuts out the others
_PATIENCE = 5  # seconds that a client may lag when another needs its room


class Client:
    """The other end of a request. ASGI alone does not tell whether it lags or has gone: a `Connection` does."""

    held = 0  # bytes of a body that is arriving, or of a reply that is leaving

    def lag(self) -> float:
        return 0

    def drop(self) -> None:
        raise NotImplementedError

    def attended(self) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()


class Budget:
    """Room for `count` bodies of `size` bytes. Small ones have as much again, which large ones cannot take."""

    def __init__(self, count: int, size: int) -> None:
        self.held, self._limit, self._few = 0, count * size, min(count, _FEW)
        self._holders: set[Client] = set()

    def claim(self, client: Client, size: int) -> bool:
        """Whether it may hold `size` bytes in place of what it held, if need be at the cost of stalled clients."""
        self.release(client)
        if size > _TINY_BYTES and self.held + size > self._limit:
            rivals = [holder for holder in self._holders if (holder.held > SMALL_BYTES) == (size > SMALL_BYTES)]
            rivals.sort(key=lambda holder: holder.lag())
            excess = sum(holder.held for holder in rivals) + size - self._limit
            while excess > 0 and len(rivals) >= self._few:
                if (slowest := rivals.pop()).lag() < _PATIENCE:
                    return False
                excess -= slowest.held
                self.release(slowest)
                slowest.drop()
        self._holders.add(client)
        self.held, client.held = self.held + size, size
        return True

    def release(self, client: Client) -> None:
        self._holders.discard(client)
        self.held, client.held = self.held - client.held, 0
