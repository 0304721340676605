"""Counting the bytes that are in use on a device."""

from __future__ import annotations

import threading

from onnxcl.runtime.driver import cl


class Ledger:
    def __init__(self) -> None:
        self.live = self.peak = 0
        self._lock = threading.RLock()  # the garbage collector may end a lease while this thread begins another

    def add(self, size: int) -> None:
        with self._lock:
            self.live += size
            self.peak = max(self.peak, self.live)


class Lease:
    """Bytes that count as live for as long as this object is."""

    def __init__(self, ledger: Ledger, size: int) -> None:
        self._ledger, self._size = ledger, size
        ledger.add(size)

    def __del__(self) -> None:
        self._ledger.add(-self._size)


class Counted(cl.Buffer):
    lease: Lease
