"""Ctrl-C waits until a step has ended, where the state is whole. A second one does not."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    def __init__(self) -> None:
        self._is_pending = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        def defer(number: int, frame: object) -> None:
            self.raise_if_pending()
            self._is_pending = True

        in_main_thread = threading.current_thread() is threading.main_thread()
        if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, defer)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def raise_if_pending(self) -> None:
        if self._is_pending:
            raise KeyboardInterrupt
