"""Numbers as text."""

from onnxcl.converters.handlers.values import Value, translates


@translates("AsString")
def as_string(x: Value, *, width: int = -1, fill: str = "") -> None:
    """ONNX leaves the spelling to the runtime, and runtimes agree only on plain integers."""
    if x.dtype.kind not in "iu" or width > 0 or fill:
        raise ValueError("only integers without a width or a fill can become text, so format others after the model")
