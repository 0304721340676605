import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.errors import ModelError
from tests.operators.node_cases import Case, Fed, assert_agree, assert_one_lowering_serves, noise, run, run_reference

NONE = np.zeros(0, np.int64)


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_rearrangements_agree_with_onnxruntime(dtype):
    x = (noise(2, 1, 3, 4) > 0) if dtype == "bool" else noise(2, 1, 3, 4, dtype=dtype)
    assert_agree(
        Case("Identity", x),
        Case("Shape", x),
        Case("Shape", x, start=-3, end=-1),
        Case("Shape", x, start=3, end=1),
        Case("Shape", x, start=-9, end=9),
        Case("Size", x),
        Case("Reshape", x, [0, -1, 2]),
        Case("Reshape", x, Fed([4, 6])),
        Case("Reshape", x[:1, :, :1, :1], NONE),
        *(Case("Flatten", x, axis=axis) for axis in (0, 2, 4, -1, -4)),
        Case("Squeeze", x),
        Case("Squeeze", x[:1], [-3]),
        Case("Unsqueeze", x, [-1, 2, 0]),
        Case("Transpose", x),
        Case("Transpose", x, perm=[2, 0, 3, 1]),
        Case("Expand", x, [2, 1, 5, 1, 4]),
        Case("Expand", x, [1]),
        Case("Tile", x, [2, 3, 1, 2]),
        Case("Concat", x, Fed(x[:, :, :1]), x, axis=-2),
        Case("Split", x, [1, 3], axis=-1, outputs=2),
        Case("Split", x, axis=2, num_outputs=2, outputs=2),
    )


@pytest.mark.parametrize("allowzero", [0, 1])
def test_an_empty_batch_can_be_flattened(allowzero):
    (flat,) = run(Case("Reshape", noise(0, 2, 3), [0, -1], allowzero=allowzero))
    assert flat.shape == (0, 6)


def test_empty_tensors_keep_their_shapes():
    x = noise(2, 3)
    assert_agree(
        Case("Reshape", noise(0, 3, 4), [3, 4, 0], allowzero=1),
        Case("Reshape", noise(0, 3, 4), [-1, 6]),
        Case("Flatten", noise(2, 0, 4)),
        Case("Concat", noise(2, 0), Fed(x), axis=1),
        Case("Split", x, [0, 3, 0], axis=1, outputs=3),
        Case("Tile", x, [0, 2]),
        Case("Expand", noise(1, 3), [0, 3]),
    )


def test_an_empty_list_of_axes_squeezes_nothing():
    # The specification removes every axis of size 1 only if the input is left out. onnxruntime does so here too.
    assert run(Case("Squeeze", noise(1, 2), NONE))[0].shape == (1, 2)


def test_old_opsets_take_axes_and_sizes_as_attributes():
    x = noise(1, 6, 1)
    assert_agree(
        Case("Squeeze", x, axes=[2]),
        Case("Squeeze", x),
        Case("Unsqueeze", x, axes=[4, 0]),
        Case("Split", x, axis=1, split=[2, 4], outputs=2),
        Case("Split", x, axis=1, outputs=3),
        opset=7,
    )


def test_blocks_move_between_depth_and_space_in_both_orders():
    x = noise(2, 12, 4, 6)
    cases = [Case(op, x, blocksize=2, mode=mode) for op in ("DepthToSpace", "SpaceToDepth") for mode in ("DCR", "CRD")]
    assert_agree(*cases, opset=28, peer=run_reference)


def test_shape_arithmetic_stays_symbolic():
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Size", ["x"], ["size"]),
        make_node("Gather", ["shape", "one"], ["rows"]),
        make_node("Unsqueeze", ["rows", "front"], ["listed"]),
        make_node("Concat", ["rest", "listed"], ["target"], axis=0),
        make_node("Reshape", ["x", "target"], ["reshaped"]),
        make_node("Expand", ["one", "shape"], ["expanded"]),
        make_node("Tile", ["front", "listed"], ["tiled"]),
        make_node("Flatten", ["x"], ["flat"], axis=2),
        make_node("Split", ["x"], ["left", "right"], axis=1, num_outputs=2),
        make_node("ConstantOfShape", ["shape"], ["zeros"]),
        make_node("Range", ["one", "rows", "two"], ["odd"]),
        make_node("Cast", ["rows"], ["end"], to=1),
        make_node("Range", ["unit", "end", "unit"], ["counted"]),
        make_node("Trilu", ["x"], ["upper"]),
    ]
    constants = {"one": 1, "two": 2, "front": [0], "rest": [-1], "unit": np.float32(1)}
    assert_one_lowering_serves(nodes, [(2, 5, 4), (3, 8, 4), (1, 3, 4)], constants)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("Reshape", noise(2, 3), [4, -1]), "cannot become"),
        (Case("Reshape", noise(2, 3), [-1, -1]), "cannot become"),
        (Case("Reshape", noise(2, 3), [2, 3, 0]), "copies an axis"),
        (Case("Squeeze", noise(2, 3), [0]), "size 1"),
        (Case("Unsqueeze", noise(2, 3), [0, -4]), "twice"),
        (Case("Expand", noise(2, 3), [4]), "broadcast"),
        (Case("Tile", noise(2, 3), [2]), "repeated"),
        (Case("Split", noise(5), [2, 2], outputs=2), "cannot be split"),
        (Case("DepthToSpace", noise(1, 6, 2, 2), blocksize=2), "cannot become"),
    ],
)
def test_an_invalid_node_is_an_error_that_names_it(case, reason):
    with pytest.raises(ModelError, match=f"{case.op} node.*{reason}"):
        run(case)
