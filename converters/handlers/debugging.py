"""An export neither prints nor asserts. Most such operations have no results, and so nothing needs them."""

from onnxcl.converters.handlers.values import Value, translates


@translates("Print")
def print_(x: Value, *printed: Value) -> Value:
    return x
