"""Counting the bytes that are in use on a device."""

import os
import threading
from weakref import WeakSet


class Ledger:
    def __init__(self, name: str, capacity: int) -> None:
        self.name, self.capacity = name, capacity
        self.live = self.peak = 0
        self._lock = threading.RLock()  # the garbage collector may end a lease while this thread begins another
        _ledgers.add(self)

    def add(self, size: int) -> None:
        with self._lock:
            self.live += size
            self.peak = max(self.peak, self.live)

    def restart_peak(self) -> int:
        """Forget earlier peaks. Returns the bytes that are live."""
        with self._lock:
            self.peak = self.live
            return self.live


class Lease:
    """Bytes that count as live for as long as this object is."""

    def __init__(self, ledger: Ledger, size: int) -> None:
        self._ledger, self._size = ledger, size
        ledger.add(size)

    def __del__(self) -> None:
        self._ledger.add(-self._size)


def holdings() -> str:
    """For an error. A driver may grant any buffer and fail at its first use, so all of them are what was needed."""
    return "".join(f" onnxcl holds {x.live:,} of the {x.capacity:,} bytes of {x.name}." for x in _ledgers if x.live)


def _forget_other_threads() -> None:
    for ledger in _ledgers:
        ledger._lock = threading.RLock()


_ledgers = WeakSet[Ledger]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
