"""The backends, families of products and drivers that one test may be run on."""

import pytest

BACKENDS = {
    "cpu": {"backend": "cpu"},
    "gpu": {"backend": "gpu"},
    "pocl cpu": {"device": "pocl", "backend": "cpu"},
    "pocl gpu": {"device": "pocl", "backend": "gpu"},
    "direct": {"backend": "gpu", "units": frozenset({"direct"})},
    "joined": {"backend": "gpu", "relays": True, "bundles": True},
}


def on_backends(*default, slow=BACKENDS):
    """Gives a test `options`. The default suite has time for only the backends that are named first."""
    marks = dict.fromkeys(slow, pytest.mark.slow) | dict.fromkeys(default, ())
    return pytest.mark.parametrize("options", [pytest.param(BACKENDS[x], id=x, marks=marks[x]) for x in marks])
