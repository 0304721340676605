"""Choosing between two tensors."""

from onnxcl.converters.handlers.values import Value, translates


@translates("SelectV2")
def select(condition: Value, yes: Value, no: Value) -> Value | None:
    """tf2onnx multiplies by the condition, which lets an infinity on the side not chosen spoil the result."""
    return condition.where(yes, no) if yes.dtype.kind == "f" else None


@translates("Select")
def select_rows(condition: Value, yes: Value, no: Value) -> Value | None:
    if yes.dtype.kind == "f" and condition.rank == 1 and yes.rank > 1:
        condition = condition.apply("Unsqueeze", list(range(1, yes.rank)))
    return select(condition, yes, no)
