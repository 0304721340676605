"""What a checkpoint's state looks like. Its checksum finds damage, but not the edits of a person or of a program."""

from types import NoneType
from typing import Any

import numpy as np

# A pattern is a type, a range, a tuple of choices, a list of one pattern, or a dict. A dict has just its keys, but for
# `str`, which stands for any others, and keys that end in "?", which may be absent.
_COUNT, _NUMBER, _ARRAYS = range(2**53), (int, float), {str: np.ndarray}
_MONITOR: dict[Any, Any] = {
    "best?": (*_NUMBER, np.generic, NoneType),
    "best_weights?": (_ARRAYS, [np.ndarray], NoneType),
    **{f"{key}?": _COUNT for key in ("best_epoch", "stopped_epoch", "wait", "cooldown_counter")},
    str: object,
}
_RUN = {
    "data": dict,
    "fingerprint": (int, NoneType),
    "position": {
        **dict.fromkeys(("first_step", "epoch", "lap", "batch"), _COUNT),
        "first_rate": (*_NUMBER, NoneType),
        "step": (_COUNT, NoneType),
        "seconds": _NUMBER,
    },
    "tallies": (_ARRAYS, NoneType),
    "logs": (dict, NoneType),
    "shapes": [[[range(2**31)]]],
    "history": {"epoch": [_COUNT], "logs": [dict], "seconds": [_NUMBER]},
    "callbacks": {"EarlyStopping.1?": _MONITOR, "ReduceLROnPlateau.1?": _MONITOR, str: dict},
    "stopper": (str, NoneType),
}
STATE = {
    "variables": _ARRAYS,
    "slots": {str: _ARRAYS},
    "steps": _COUNT,
    "seed": int,
    "learning_rate": (*_NUMBER, NoneType),
    "optimizer": dict,
    "trainable": [str],
    "models?": [str],
    "run": (_RUN, NoneType),
}


def fits(value: Any, pattern: Any) -> bool:
    if isinstance(pattern, tuple):
        return any(fits(value, choice) for choice in pattern)
    if isinstance(pattern, list):
        return isinstance(value, list) and all(fits(item, pattern[0]) for item in value)
    if isinstance(pattern, dict):
        needed = {key for key in pattern if key is not str and not key.endswith("?")}
        if not isinstance(value, dict) or not needed <= value.keys():
            return False
        for key, item in value.items():
            wanted = pattern.get(key) or pattern.get(f"{key}?") or pattern.get(str)
            if wanted is None or not fits(item, wanted):
                return False
        return True
    if isinstance(pattern, range):
        return type(value) is int and value in pattern
    return isinstance(value, pattern)
