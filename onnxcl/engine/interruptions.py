"""How a thread that has other calls to get on with, such as a server's, has a call end between its stages."""

from collections.abc import Callable
from contextvars import ContextVar

warm_only = ContextVar("warm_only", default=False)  # a call would rather fail than wait for a plan
is_wanted = ContextVar[Callable[[], bool] | None]("is_wanted", default=None)  # whether anybody waits for the results


class Cold(Exception):
    """Under `warm_only`, the session holds no plan for the call."""


class Abandoned(Exception):
    """`is_wanted` said no."""
