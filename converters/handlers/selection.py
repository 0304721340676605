"""Choosing between two tensors."""

from onnxcl.converters.handlers.values import Value, translates


@translates("SelectV2")
def select(condition: Value, yes: Value, no: Value) -> Value | None:
    """tf2onnx multiplies by the condition, which lets an infinity on the side not chosen spoil the result."""
    return None if yes.dtype.kind in "biu" else condition.where(yes, no)


@translates("Select")
def select_rows(condition: Value, yes: Value, no: Value) -> Value | None:
    """A vector of conditions chooses along the first axis."""
    if not (condition.has_rank and yes.has_rank):
        ones = yes.sizes() * 0 + 1
        sizes = condition.vector(condition.sizes(), ones).part(0, ones.apply("Shape"))
        return condition.reshape(sizes).where(yes, no)
    if yes.dtype.kind not in "biu" and condition.rank == 1 and yes.rank > 1:
        condition = condition.unsqueeze(*range(1, yes.rank))
    return select(condition, yes, no)
