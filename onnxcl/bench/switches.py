"""The optimisations that a case can switch off, to see what each is worth."""

from collections.abc import Sequence
from typing import Any

from onnxcl.plan.target import Options

# The name of each switch, with its field of `Options`.
SWITCHES = {
    "fusion": "fuse",
    "layout": "sink_permutes",
    "folding": "fold_scales",
    "winograd": "winograd",
    "relays": "relays",
    "bundles": "bundles",
    "tuning": "tuned",
    "memory-reuse": "reuse_memory",
    "target": "portable",
}


def options_without(off: Sequence[str]) -> Options:
    fields: dict[str, Any] = {SWITCHES[name]: name == "target" for name in off}
    return Options(**fields)
