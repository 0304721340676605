"""Translations of TensorFlow operations that tf2onnx lacks or gets wrong, a file per family.

`values.py` has the notation. Each handler needs a row in the table of the sweep, which compares it with TensorFlow.
"""

import importlib
import pkgutil

from onnxcl.converters.handlers.values import HANDLERS, Handler

__all__ = ["HANDLERS", "Handler"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
