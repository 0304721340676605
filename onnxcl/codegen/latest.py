"""The kernel that turns a scatter's indices into a gather's."""

from onnxcl.codegen.block import Block
from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Kernel, Rendered
from onnxcl.graph.dims import index_symbol


def render_latest(group: Group, setting: Setting) -> Rendered:
    kernel, (anchor,) = Kernel(group, setting), group.anchors
    (rows,) = anchor.inputs
    size = 1 if setting.target.backend == "cpu" else min(setting.target.group_size, 256)
    load = Block(kernel, 1).assign("place", rows, (index_symbol("position", rows.size),))
    variables = {"places": anchor.size, "positions": rows.size, "load": str(load), "result": kernel.pointer(anchor)}
    return kernel.render(f"{setting.target.backend}/latest", 1, size, size=size, **variables)
