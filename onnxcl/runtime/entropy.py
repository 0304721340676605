"""What a session's random operators start from in each call."""

import os
from collections.abc import Callable, Iterator
from itertools import count


def numbered_keys(new_key: Callable[[], bytes] = lambda: os.urandom(8)) -> Iterator[int]:
    """For each call its number in 32 bits, which operators with a seed use, and above that 64 bits for the others."""
    # Threads share it, which a generator does not allow.
    numbers = count()
    return iter(lambda: next(numbers) % 2**32 + (int.from_bytes(new_key()) << 32), None)
