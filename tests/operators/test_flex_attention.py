import onnx

from tests.operators.packing import Case, normal, pack, run_reference
from tests.support import assert_close, run_onnxcl

DOMAIN = "ai.onnx.preview"


def modifier(name):
    given, result = (onnx.helper.make_tensor_value_info(name + end, onnx.TensorProto.FLOAT, [None] * 4) for end in "xy")
    return onnx.helper.make_graph([onnx.helper.make_node(name, [given.name], [result.name])], name, [given], [result])


def test_modifiers_apply_before_and_after_the_softmax():
    inputs = normal(2, 4, 3, 5), normal(2, 2, 7, 5), normal(2, 2, 7, 6)
    modifiers = {"score_mod": modifier("Tanh"), "prob_mod": modifier("Sqrt")}
    model, feed = pack([Case("FlexAttention", *inputs), Case("FlexAttention", *inputs, scale=0.2, **modifiers)], 26)
    model.opset_import.append(onnx.helper.make_opsetid(DOMAIN, 1))
    for node in model.graph.node:
        node.domain = DOMAIN
    assert_close(run_onnxcl(model, feed), run_reference(model, feed))
