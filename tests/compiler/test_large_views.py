"""Random chains of views of large tensors, whose index arithmetic comes near 32 bits although they do not."""

import math
import random

import numpy as np
import pytest
from onnx.helper import make_node

from tests.support import assert_close, make_model, open_session, run_onnxruntime

END = 2**62


def chain(links):
    """A link is an operator, its further inputs and its attributes. The input "shape" is that of x."""
    nodes, constants, value = [make_node("Shape", ["x"], ["shape"])], {}, "x"
    for n, (op, inputs, attributes) in enumerate(links):
        names = [x if isinstance(x, str) else f"c{n}_{k}" for k, x in enumerate(inputs)]
        constants |= {name: x for name, x in zip(names, inputs, strict=True) if not isinstance(x, str)}
        nodes.append(make_node(op, [value, *names], [value := f"v{n}"], **attributes))
    return make_model(nodes, {"x": np.zeros((1, 1, 1), np.float32)}, [value], constants)


def check(links, shapes, **options):
    session = open_session(model := chain(links), **options)
    for shape in shapes:
        feed = {"x": np.arange(math.prod(shape), dtype=np.float32).reshape(shape)}
        assert_close(session.run(None, feed), run_onnxruntime(model, feed), 0)


def random_links(rng):
    """Each keeps the rank and the number of elements."""
    links = []
    for _ in range(rng.randint(2, 5)):
        axis, shift = rng.randrange(3), rng.randint(1, 3)
        pads = [shift * (n == axis) for n in range(6)]
        links.append(("Transpose", [], {"perm": rng.sample(range(3), 3)}))
        links += rng.choice(
            (
                [],
                [("Slice", [[-1], [-END], [axis], [-1]], {})],
                [("Pad", [pads], {}), ("Slice", [[0], [-shift], [axis]], {})],
                [("Flatten", [], {"axis": rng.randint(1, 2)}), ("Transpose", [], {})],
            )
        )
        links.append(("Reshape", ["shape"], {}))
    return links


@pytest.mark.parametrize(
    ("times", "shapes"), [(4, [(2, 88, 39)]), (3, [(3, 224, 224)]), (2, [(2, 5, 7), (3, 6, 8), (3, 1081, 1921)])]
)
def test_transposes_and_reshapes_in_turn(times, shapes):
    check([("Transpose", [], {}), ("Reshape", ["shape"], {})] * times, shapes)


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 100))])
def test_a_random_chain(seed):
    rng = random.Random(seed)
    large = [tuple(rng.sample([rng.randint(2, 9), rng.randint(50, 1500), rng.randint(50, 1100)], 3)) for _ in range(2)]
    check(random_links(rng), [large[0], (5, 6, 7), large[1]], backend=("cpu", "gpu")[seed % 2])
