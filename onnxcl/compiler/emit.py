"""Write down the plan: each launch with its operands, and how long each tensor lives."""

from collections.abc import Callable
from typing import TypeAlias

from onnxcl.codegen.group import Group, Setting, buffer_size, is_fed
from onnxcl.codegen.kernel import Argument, Fault, Workspace, prelude
from onnxcl.compiler.join_launches import join_launches
from onnxcl.compiler.rendered_groups import flops, traffic
from onnxcl.graph.contractions import Attend, Contract, PanelProduct
from onnxcl.graph.dtypes import INT32, INT64, Data, stored_as
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Spec, replaced
from onnxcl.graph.recurrence import Slot
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.tiles import Precision
from onnxcl.graph.updates import Write
from onnxcl.plan.plan import InPlace, Launch, Operand, Plan, Scratch

OnKernel: TypeAlias = Callable[[str, str, str], None]  # takes the prelude, and a kernel's name and source


def emit(graph: Graph, groups: list[Group], setting: Setting, on_kernel: OnKernel | None) -> Plan:
    target = setting.target
    shared = prelude(target, {x.dtype for x in graph.nodes})
    steps = list(join_launches(groups, setting, lambda x: on_kernel and on_kernel(shared, x.name, x.source)))
    kernels: dict[str, str] = {}
    launches: list[Launch] = []
    weights: list[Data] = []
    scratch: list[Scratch] = []
    faults: list[tuple[int, ...]] = []
    operands: dict[Argument | None, Operand] = {None: Operand("sizes", 0, 4)}
    operands |= {x: Operand("input", n, x.dtype.itemsize) for n, x in enumerate(graph.inputs.values())}
    operands |= {x: Operand("output", n, x.dtype.itemsize) for n, x in enumerate(graph.outputs.values())}
    writes = {n: (x, x.op) for n, x in enumerate(graph.outputs.values()) if isinstance(x.op, Write)}
    operands |= {x: operands[x.inputs[0]] for x, _ in writes.values()}
    carried: dict[tuple[int, int], int] = {}  # the scratch of each value that a loop carries
    # Lives are counted in stages, of which a CPU's relay has several.
    stages = [(step.group, stage) for step in steps for stage in step.kernel.stages or [step.kernel.arguments]]
    loop_ends = {group.loop.loop: number for number, (group, _) in enumerate(stages) if group.loop}

    def declare(x: Argument, now: int) -> Operand:
        if isinstance(x, Fault):
            faults.append(x.gather.origin)
            return Operand("fault", len(faults) - 1, 4)
        first = now if target.options.reuse_memory else 0
        if isinstance(x, Workspace):
            if x.words is None:
                return Operand("counters", 0, 4)
            scratch.append(Scratch(4 * x.words, first, 0))
            return Operand("scratch", len(scratch) - 1, 4)
        assert isinstance(x, Tensor)
        item_bytes = setting.storage(x).item_bytes
        if x.value is not None:
            narrower = setting.stored_as.get(x)
            weights.append(stored_as(x.value, narrower) if narrower else x.value)
            return Operand("weight", len(weights) - 1, item_bytes)
        number = carried.setdefault((x.op.loop, x.op.number), len(scratch)) if isinstance(x.op, Slot) else len(scratch)
        if number == len(scratch):
            scratch.append(Scratch(buffer_size(x) * item_bytes, first, 0))
        return Operand("scratch", number, item_bytes)

    for now, (group, arguments) in enumerate(stages):
        for x in arguments:
            if x is not None and x not in operands:
                operands[x] = declare(x, now)
            if (operand := operands[x]).space == "scratch":
                tensor = scratch[operand.number]
                last = now if target.options.reuse_memory else len(stages)
                if group.loop and stages[tensor.first][0].loop != group.loop:
                    last = max(last, loop_ends[group.loop.loop])  # the next iteration needs it again
                scratch[operand.number] = tensor._replace(last=last)
    for group, kernel, iterations in steps:
        product = group.product
        kernels[kernel.name] = kernel.source
        given = [operands[x] for x in kernel.arguments]
        given[: kernel.in_bytes] = (x._replace(item_bytes=1) for x in given[: kernel.in_bytes])
        launches.append(
            Launch(
                kernel.name,
                tuple(given),
                kernel.groups,
                kernel.group_size,
                kernel.elastic,
                loop=(group.loop.loop, iterations) if group.loop else None,
                origin=_origin(group),
                flops=iterations * flops(group),
                arithmetic=_arithmetic(group),
                traffic=iterations * traffic(kernel, setting),
                tiling=(product.problem, product.tile) if product and product.integers is None else None,
            )
        )
    overwriting = {x for group in groups for x in group.overwrites.values()}
    may_split = target.splits_launches and target.backend == "gpu"
    return Plan(
        prelude=shared,
        kernels=kernels,
        launches=tuple(launches),
        inputs={name: x.spec for name, x in graph.inputs.items()},
        outputs={name: _as_given(x) for name, x in graph.outputs.items()},
        in_place={n: InPlace(operands[x].number, op.axis, x.shape[op.axis]) for n, (x, op) in writes.items()},
        overwriting=frozenset(name for name, x in graph.outputs.items() if x in overwriting),
        weights=tuple(weights),
        scratch=tuple(scratch),
        faults=tuple(faults),
        sizes=setting.sizes,
        size_dtype=INT32 if "long" in target.lacking else INT64,
        takes_loose_inputs=target.backend == "cpu" and not any(map(_reads_fed_panels, graph.nodes)),
        pace=target.cores * target.gpu_costs.operations_per_second if may_split else None,
    )


def _reads_fed_panels(x: Tensor) -> bool:
    """A product's template reads its right side as aligned vectors, and not through the hooks."""
    return isinstance(x.op, Contract | PanelProduct) and is_fed(x.inputs[1].base)


def _as_given(x: Tensor) -> Spec:
    """An output, without any room that it has to grow."""
    return Spec(replaced(x.shape, x.op.axis, x.op.length), x.dtype) if isinstance(x.op, Write) else x.spec


def _arithmetic(group: Group) -> Precision:
    if group.product is not None:
        return group.product.problem.operands
    return next((x.op.operands for x in group.anchors if isinstance(x.op, Attend)), "fp32")


def _origin(group: Group) -> tuple[int, ...]:
    """The ONNX nodes that a kernel computes. Reading a node's result through that node's own views does not count."""
    computed = (x for x in group.nodes if x.base is x or x.origin != x.base.origin)
    return tuple(sorted({number for x in computed for number in x.origin}))
