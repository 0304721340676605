"""On a CPU, take a large batch through the network a few rows at a time, so that activations stay in the cache."""

from onnxcl.graph.algorithms import scan
from onnxcl.graph.dims import hint, same
from onnxcl.graph.graph import Graph, in_order
from onnxcl.graph.node import building, is_static
from onnxcl.graph.primitives import Conv, Input, replaced
from onnxcl.graph.sharding import Layout, Sharding
from onnxcl.graph.shards import Piece, needs, rebuilt, repeats
from onnxcl.graph.tensor import Tensor, full
from onnxcl.plan.target import Target

_WEIGHTS_PER_RESULT = 2


def split_batch(graph: Graph, target: Target) -> Graph:
    rows = next((x.shape[0] for x in graph.inputs.values() if x.rank), 1)
    if not isinstance(rows, int) or not all(is_static(x.shape) for x in graph.nodes):
        return graph
    if (count := _rows_at_a_time(graph, rows, target)) == rows:
        return graph
    batch = [name for name, x in graph.inputs.items() if same(x.shape[:1], (rows,))]
    sharding, plain = Sharding(graph.nodes, rows, batch, (), lambda x: False), Layout(rows, 0, 1)
    if sharding.in_loops or any(sharding.layouts.get(x) != plain or x.shape[0] != rows for x in graph.outputs.values()):
        return graph

    def step(iteration: Tensor, _: list[Tensor]) -> list[Tensor]:
        built: dict[Piece, Tensor] = {}
        roots: list[Piece] = [(x, plain) for x in graph.outputs.values()]
        for piece in in_order(roots, lambda piece: needs(sharding, piece)):
            node, layout = piece
            scope.origin, operands = node.origin, sharding.operands(node, layout)
            if layout is None:
                built[piece] = node
            elif operands is None or isinstance(node.op, Input):
                built[piece] = _part(node, layout, iteration, count)
            else:
                built[piece] = rebuilt(node, [built[x] for x in needs(sharding, piece)], layout, operands[0], count)
        return [built[piece] for piece in roots]

    with building() as scope:
        starts = [full((count, *x.shape[1:]), 0, x.dtype) for x in graph.outputs.values()]
        parts = scan(step, starts, rows // count, keep=range(len(starts)))
        outputs = {name: y.reshape(x.shape) for (name, x), y in zip(graph.outputs.items(), parts, strict=True)}
    return Graph(outputs).rewrite(lambda node, inputs: None)  # which merges the nodes of the two scopes


def _rows_at_a_time(graph: Graph, rows: int, target: Target) -> int:
    """Each part reads all the weights again, which must cost less than its activations save."""
    room = target.cpu_costs.shared_cache_bytes * target.cores // 4
    sizes = [hint(x.size) for x in graph.nodes if isinstance(x.op, Conv)]
    if not sizes or max(sizes) <= room:
        return rows
    weights = sum(x.value.size for x in graph.nodes if x.value is not None)
    counts = [n for n in range(1, rows) if rows % n == 0 and weights * rows <= _WEIGHTS_PER_RESULT * n * sum(sizes)]
    fitting = [n for n in counts if max(sizes) * n <= room * rows]
    return max(fitting, default=rows)


def _part(x: Tensor, layout: Layout, iteration: Tensor, count: int) -> Tensor:
    axis, each = layout.axis, count * layout.run
    parts = x.reshape(replaced(x.shape, axis, repeats(x, layout), layout.rows // count, each))
    return parts.gather(axis + 1, iteration).reshape(replaced(x.shape, axis, repeats(x, layout) * each))
