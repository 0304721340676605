"""What each exporter leaves in an ONNX file about the model that it came from."""

import onnx

from onnxcl.training.onnx.exporters.base import Exporter
from onnxcl.training.onnx.exporters.dynamo import Dynamo, is_labelled
from onnxcl.training.onnx.exporters.optimised import Optimised, fused_operators
from onnxcl.training.onnx.exporters.tf2onnx import Tf2onnx
from onnxcl.training.onnx.exporters.torchscript import TorchScript


def exporter_of(proto: onnx.ModelProto) -> Exporter:
    if fused_operators(proto):
        return Optimised(proto)
    if is_labelled(proto):
        return Dynamo(proto)
    return {"pytorch": TorchScript, "tf2onnx": Tf2onnx}.get(proto.producer_name, Exporter)(proto)
