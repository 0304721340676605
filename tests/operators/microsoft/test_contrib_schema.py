"""No schema checks these nodes before they are lowered."""

import inspect

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from onnxcl.errors import ModelError
from onnxcl.operators.registry import LOWERINGS
from tests.operators.microsoft.contrib_cases import assert_refused, contrib, evaluate, ints, normal, steps
from tests.operators.node_cases import pack

X, W = normal(2, 3, 8), normal(8, 24)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (contrib("Gelu", ints(1)), "its input x must be float32 or .*, not int32"),
        (contrib("BiasGelu", X), "missing a required argument: 'bias'"),
        (contrib("BiasGelu", X, None), "its input bias is left out, but is not optional"),
        (contrib("Gelu", X, X), "too many positional arguments"),
        (contrib("QuickGelu", X, alpha="big"), "'alpha' must be of type float, not 'big'"),
        (contrib("Attention", X, W), "missing a required .*'num_heads'"),
        (contrib("Attention", X, W, num_heads=2.0), "'num_heads' must be of type int, not 2.0"),
        (contrib("Attention", X, W, num_heads=2, unidirectional=2), "'unidirectional' must be 0 or 1, not 2"),
        (contrib("Attention", X, W, num_heads=2, qkv_hidden_sizes=8), "must be a list of int, not 8"),
        (contrib("NhwcMaxPool", steps(np.uint8, 1, 4, 2), kernel_shape=[2.0]), "must be a list of int"),
    ],
)
def test_a_node_is_checked_against_its_lowerings_annotations(case, message):
    assert_refused(case, message)


def test_an_attribute_cannot_refer_to_a_function_outside_one():
    model, feed = pack([contrib("QuickGelu", X)], 21)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    with pytest.raises(ModelError, match="refers to one of a function"):
        evaluate(model, feed)


def test_each_lowering_takes_the_inputs_and_attributes_of_onnxruntimes_schema():
    schemas = {f"{schema.domain}.{schema.name}": schema for schema in get_all_operator_schema()}
    names = [name for name in LOWERINGS if name.startswith("com.microsoft.")]
    assert names
    for name in names:
        parameters = LOWERINGS[name][0].signature.parameters.values()
        attributes = {x.name.rstrip("_") for x in parameters if x.kind is inspect.Parameter.KEYWORD_ONLY}
        assert attributes >= set(schemas[name].attributes), name
        assert len(parameters) - len(attributes) == len(schemas[name].inputs), name
