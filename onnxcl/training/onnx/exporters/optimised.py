"""Files that onnxruntime has optimised since their export, so that their exporter's hints no longer hold."""

import onnx

from onnxcl.errors import abridged
from onnxcl.importer.editing import nested
from onnxcl.training.onnx.dataflow import Dataflow
from onnxcl.training.onnx.exporters.base import Exporter
from onnxcl.training.onnx.roles import Damage, Survey


def fused_operators(proto: onnx.ModelProto) -> list[str]:
    nodes = nested(proto.graph.node)
    return sorted(
        {x.op_type for x in nodes if x.domain.startswith("com.microsoft") or x.op_type.startswith("Simplified")}
    )


class Optimised(Exporter):
    def amend(self, flow: Dataflow, found: Survey) -> None:
        what = (
            f"it has onnxruntime's {abridged(fused_operators(self.proto))}, whose optimiser drops dropout, folds "
            "batch norm, and merges or quantises weights"
        )
        found.damage.append(Damage(what, "Train the file as it was before that, and optimise the result."))
