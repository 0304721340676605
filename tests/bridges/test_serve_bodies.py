"""Raw binary requests, as Triton's extension for binary tensors has them, and JSON too long to be read at once."""

import json

import numpy as np
import pytest

from onnxcl.bridges.serve import long_json
from onnxcl.bridges.serve.protocol import ModelInterface
from onnxcl.engine.feeds import NodeArg
from onnxcl.errors import InputError

FLOATS = np.arange(6, dtype=np.float32)
LONG = np.random.default_rng(0).standard_normal((50, 1, 40, 3)).astype(np.float32)


def interface(*shapes, kind="float", is_batched=False):
    inputs = [NodeArg(name, f"tensor({kind})", shape) for name, shape in zip("xz", shapes, strict=False)]
    return ModelInterface("m", inputs, [NodeArg("y", "tensor(float)", [])], is_batched)


def read(data, shape=LONG.shape):
    body = f'{{"inputs": [{{"data": {data}, "name": "x", "datatype": "FP32", "shape": {list(shape)}}}]}}'
    return interface([None] * len(shape)).read(bytearray(body.encode()), None).feed["x"]


@pytest.mark.parametrize(
    ("declared", "is_batched", "shape"),
    [([2, 3], False, (2, 3)), ([2, "n"], False, (2, 3)), (["n", 2], True, (3, 2)), (["n", 3, None], True, (1, 3, 2))],
)
def test_a_raw_requests_length_gives_its_open_size(declared, is_batched, shape):
    request = interface(declared, is_batched=is_batched).read(bytearray(FLOATS), "0")
    np.testing.assert_array_equal(request.feed["x"], FLOATS.reshape(shape), strict=True)
    assert request.outputs == {"y": True}


@pytest.mark.parametrize(("declared", "is_batched"), [([1], False), (["n", 1], True)])
def test_a_raw_string_has_no_length_before_it(declared, is_batched):
    x = interface(declared, kind="string", is_batched=is_batched).read(bytearray("naïve".encode()), "0").feed["x"]
    assert x.shape == (1,) * len(declared) and x.item() == "naïve"


@pytest.mark.parametrize(
    ("shapes", "kind", "message"),
    [
        ([[3], [3]], "float", "one input, but this one has 2"),
        ([["n", "m"]], "float", "several open sizes"),
        ([["n", 4]], "float", "has 24 bytes"),
        ([[5]], "float", "has 24 bytes"),
        ([[2]], "string", "holds one string"),
    ],
)
def test_a_raw_request_whose_shape_cannot_be_deduced_is_refused(shapes, kind, message):
    with pytest.raises(InputError, match=message):
        interface(*shapes, kind=kind).read(bytearray(FLOATS), "0")


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 3}])
@pytest.mark.parametrize("x", [LONG, LONG.ravel()], ids=["nested", "flat"])
def test_long_json_keeps_every_value_in_its_place(x, layout):
    np.testing.assert_array_equal(read(json.dumps(x.tolist(), **layout)), LONG, strict=True)


def test_long_json_is_never_parsed_in_one_call():
    values = list(range(100_000))
    runs = list(long_json.loads(bytearray(json.dumps({"data": values}).encode()))["data"].runs())
    assert max(map(len, runs)) < 10_000 and [value for run in runs for value in run] == values


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("1, null]", "holds None"),
        ("1, true]", "holds True"),
        ('1, "2"]', "holds '2'"),
        ("1, 1e60]", "outside the range"),
        ("1 2]", "not valid JSON"),
        ("1, 2,]", "not valid JSON"),
        ("1, 2", "not valid JSON"),
        ("[1, 2]]", "neither flat nor nested"),
        ("1]", "has 20001 values"),
    ],
)
def test_a_fault_at_the_end_of_long_json_is_found(ending, message):
    with pytest.raises(InputError, match=message):
        read("[" + "0, " * 20_000 + ending, [20_002])


def test_long_json_that_is_nested_as_another_shape_is_refused():
    with pytest.raises(InputError, match="neither flat nor nested"):
        read(json.dumps(LONG.reshape(40, 1, 50, 3).tolist()))


def test_an_error_quotes_only_the_start_of_a_huge_name():
    with pytest.raises(InputError, match="no input 'aaa") as caught:
        interface([1]).read(bytearray(json.dumps({"inputs": [{"name": "a" * 10**6}]}).encode()), None)
    assert len(str(caught.value)) < 2000
