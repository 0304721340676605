"""Translations of TensorFlow operations that tf2onnx lacks or gets wrong, a file per family.

A handler gets tf2onnx's graph and the node, and rewrites the node in place.
"""

import importlib
import pkgutil

from onnxcl.converters.handlers.building import HANDLERS, Handler

__all__ = ["HANDLERS", "Handler"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
