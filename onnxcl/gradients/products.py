"""The gradients of matrix products and convolutions. Each is again such a product, of views."""

from onnxcl.graph.dims import Dim, Shape, product, same
from onnxcl.graph.primitives import Conv
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.transposed import transposed
from onnxcl.graph.views import Pad


def summed_product(a: Tensor, g: Tensor, shape: Shape) -> Tensor:
    """aᵀ g. The leading axes along which `shape` was broadcast join the sum, so that one product does it all."""
    lead = range(g.rank - 2)
    summed = [axis for axis in lead if same(shape[axis], 1)]
    order = [*(axis for axis in lead if axis not in summed), *summed, g.rank - 2, g.rank - 1]
    terms = product(g.shape[axis] for axis in (*summed, -2))

    def stacked(x: Tensor) -> Tensor:
        whole = x.broadcast_to((*g.shape[:-1], x.shape[-1]))
        return whole.permute(order).reshape((product(shape[:-2]), terms, x.shape[-1]))

    return (stacked(a).move_axis(-1, -2) @ stacked(g)).reshape(shape)


def image_gradient(op: Conv, x: Tensor, weights: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The image without its padding, which nobody wants a gradient for, and its cotangent."""
    space = len(op.strides)
    margins: list[Dim] = [0] * space
    while isinstance(x.op, Pad) and x.op.step == 1 and 0 < x.op.axis <= space:
        margins[x.op.axis - 1] += x.op.before
        (x,) = x.inputs
    return x, transposed(op, g, weights, margins, x.shape[1:-1])
