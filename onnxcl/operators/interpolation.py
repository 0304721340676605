"""The filters that resizing and grid sampling weigh an element's neighbours with."""

from onnxcl.graph.tensor import Tensor, where

RADIUS = {"linear": 1, "cubic": 2}  # the distance from which a filter's weight is zero


def filter_weight(mode: str, offset: Tensor, cubic_a: float = -0.75) -> Tensor:
    """The weight of an element that lies `offset` from the point to be interpolated."""
    distance = abs(offset).minimum(RADIUS[mode])
    if mode == "linear":
        return 1 - distance
    # Keys' two cubics, factored so that they are exactly zero at distances of 1 and 2.
    near = (distance - 1) * (((cubic_a + 2) * distance - 1) * distance - 1)
    far = cubic_a * (distance - 1) * (distance - 2) * (distance - 2)
    return where(distance <= 1, near, far)
