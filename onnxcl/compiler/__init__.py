"""The passes, a file each. `compile_graph` is their table of contents."""

from collections.abc import Mapping
from dataclasses import replace

from onnxcl.codegen.group import Setting
from onnxcl.compiler.approximate import approximate
from onnxcl.compiler.choose_storage import choose_storage
from onnxcl.compiler.drop_marks import drop_marks
from onnxcl.compiler.emit import OnKernel, emit
from onnxcl.compiler.expand_searches import expand_searches
from onnxcl.compiler.find_attention import find_attention
from onnxcl.compiler.fold_scales import fold_scales
from onnxcl.compiler.fuse import fuse
from onnxcl.compiler.lay_out import lay_out
from onnxcl.compiler.overwrite import overwrite
from onnxcl.compiler.pack_weights import pack_weights
from onnxcl.compiler.round_correctly import round_correctly
from onnxcl.compiler.schedule import schedule
from onnxcl.compiler.separate_pools import separate_pools
from onnxcl.compiler.sink_permutes import sink_permutes
from onnxcl.compiler.split_batch import split_batch
from onnxcl.compiler.trust_indices import trust_indices
from onnxcl.graph.graph import Graph
from onnxcl.graph.updates import Write
from onnxcl.plan.plan import Plan
from onnxcl.plan.target import Target


def compile_graph(
    graph: Graph,
    target: Target,
    sizes: tuple[str, ...] = (),
    updates: Mapping[str, str] = {},
    on_kernel: OnKernel | None = None,
) -> Plan:
    """`sizes` names the graph's symbols. Call it while `recording`, since the passes add guards too.

    For a step, `updates` names the input that each of some outputs is the next value of. `on_kernel` is told of
    kernels as they are rendered, if it is already sure that the plan will have them.
    """
    graph = drop_marks(graph)
    if target.options.sink_permutes:
        graph = sink_permutes(graph)
    if target.backend == "cpu" and target.options.fuse:
        graph = split_batch(graph, target)
    target = replace(target, keeps_cache=any(isinstance(x.op, Write) for x in graph.outputs.values()))
    graph = pack_weights(graph, target)
    if target.options.fold_scales:
        graph = fold_scales(graph)
    if target.options.fuse:
        graph = find_attention(graph, target)
    if target.units and target.options.precision != "fp32":
        graph = approximate(graph)
    if target.backend == "cpu":
        graph = separate_pools(graph)
    graph = trust_indices(round_correctly(graph, target))
    graph = lay_out(expand_searches(graph, target), target)
    groups = fuse(graph, target.options)
    overwrite(graph, groups, updates, target)
    groups = schedule(graph, groups, target, is_step=bool(updates))
    return emit(graph, groups, Setting(target, sizes, choose_storage(graph, groups, target)), on_kernel)
