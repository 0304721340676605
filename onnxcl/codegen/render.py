"""Pick a group's template. Networks repeat their layers, so groups of one form are rendered once."""

from collections.abc import Hashable
from dataclasses import replace

from onnxcl.codegen.attention import render_attention
from onnxcl.codegen.attention_parts import render_attention_parts
from onnxcl.codegen.contraction import render_contraction
from onnxcl.codegen.group import Group, Setting, buffer_size, is_fed, is_literal
from onnxcl.codegen.kernel import Argument, Fault, Rendered
from onnxcl.codegen.loops import render_loops
from onnxcl.codegen.mixing import render_mixing
from onnxcl.codegen.packed import render_matrix_vector, render_panel_product
from onnxcl.codegen.procedures import (
    render_latest,
    render_merge,
    render_running_sum,
    render_scatter,
    render_sort,
    render_suppress,
)
from onnxcl.graph.contractions import Attend, AttendInParts, Contract, MatrixVector, Mix, PanelProduct
from onnxcl.graph.graph import in_order
from onnxcl.graph.recurrence import Slot
from onnxcl.graph.searches import Latest, Merge, RunningSum, Scatter, Sort, Suppress
from onnxcl.graph.tensor import Tensor

_TEMPLATES = {
    Contract: render_contraction,
    PanelProduct: render_panel_product,
    MatrixVector: render_matrix_vector,
    Attend: render_attention,
    AttendInParts: render_attention_parts,
    Mix: render_mixing,
    Sort: render_sort,
    Merge: render_merge,
    Latest: render_latest,
    RunningSum: render_running_sum,
    Scatter: render_scatter,
    Suppress: render_suppress,
}


class Renderer:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._forms: dict[Hashable, tuple[Rendered, list[Tensor]]] = {}

    def __call__(self, group: Group) -> Rendered:
        nodes = in_order([*group.anchors, *group.outputs], lambda x: x.inputs if x in group.nodes else ())
        form = self._form(group, nodes)
        if form not in self._forms:
            render = _TEMPLATES.get(type((group.anchors or group.outputs)[0].op), render_loops)
            self._forms[form] = render(group, self._setting), nodes
        rendered, first = self._forms[form]
        own = dict(zip(first, nodes, strict=True))

        def translated(x: Argument | None) -> Argument | None:
            if isinstance(x, Fault):
                return Fault(own[x.gather])
            return own.get(x, x) if isinstance(x, Tensor) else x

        return replace(rendered, arguments=tuple(map(translated, rendered.arguments)))

    def _form(self, group: Group, nodes: list[Tensor]) -> Hashable:
        """All that the text depends on."""
        places = {node: place for place, node in enumerate(nodes)}

        def describe(x: Tensor) -> Hashable:
            stored = x.dtype, str(x.shape), self._setting.storage(x), str(buffer_size(x))
            if x in group.nodes:
                return *stored, repr(x.op), x in group.members, *map(places.get, x.inputs)
            if is_literal(x):
                return *stored, x.op
            offset = str(x.op.offset(x.spec) if isinstance(x.op, Slot) else 0)
            return *stored, x.value is None, is_fed(x), offset, places.get(group.overwrites.get(x, x))

        roles = (tuple(map(places.get, role)) for role in (group.anchors, group.outputs))
        return *map(describe, nodes), *roles, group.loop is None
