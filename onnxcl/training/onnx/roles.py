"""Telling an ONNX model's weights from its other tensors, by where they are used and what they hold."""

import math
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import onnx

from onnxcl.graph.dtypes import Data
from onnxcl.importer.editing import attribute
from onnxcl.training.onnx.dataflow import VIEWS, Dataflow, operands

# The inputs of each operator that are learnt.
LEARNT = {
    **dict.fromkeys(("Conv", "ConvTranspose", "BatchNormalization", "LayerNormalization", "PRelu"), (1, 2)),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization", "RMSNormalization"), (1, 2)),
    **dict.fromkeys(("MatMul", "Gemm", "Einsum", "Attention"), (0, 1, 2)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2, 3, 7)),
    "DeformConv": (1, 3),
    "Gather": (0,),
    # Those of onnxruntime, whose Attention has its kernel and bias among the standard one's three.
    **dict.fromkeys(("BiasGelu", "FastGelu", "BiasSplitGelu", "BiasAdd", "SimplifiedLayerNormalization"), (1,)),
    **dict.fromkeys(("FusedConv", "NhwcConv", "GroupNorm"), (1, 2)),
    **dict.fromkeys(("FusedMatMul", "FusedGemm"), (0, 1, 2)),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (2, 3, 4)),
    "SkipGroupNorm": (1, 2, 4),
    "MultiHeadAttention": (0, 1, 2, 3),
    "GroupQueryAttention": (11, 14, 15),
    "EmbedLayerNormalization": (2, 3, 4, 5, 6),
    "MatMulNBits": (5,),
}
# The inputs of fused operators that are added to the data, as a position table or a mask may be.
_ADDED = {
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (0, 1)),
    **dict.fromkeys(("Attention", "MultiHeadAttention"), (5,)),
    **dict.fromkeys(("FusedConv", "SkipGroupNorm"), (3,)),
    "BiasAdd": (2,),
    "GroupQueryAttention": (10,),
}
_PRODUCTS = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "FusedMatMul", "FusedGemm", "FusedConv", "NhwcConv")
_ARITHMETIC = ("Add", "Sum", "Sub", "Mul", "Div")
# Operators that may hold a weight as well as a constant. The constants of all others are settings.
_AMBIGUOUS = (*_ARITHMETIC, "Concat", "Where", "Max", "Min", "Pow", "RNN", "GRU", "LSTM")
_NORMS = ("Sqrt", "ReduceL2", "InstanceNormalization", "LpNormalization", "MeanVarianceNormalization")
_GELU = (math.sqrt(0.5), 0.044715, math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi), 1.702)
# The constant factors in activations that are spelled out, by an operator that the activation contains.
_FACTORS = {
    **dict.fromkeys(("Erf", "Tanh"), (0.5,)),
    **dict.fromkeys(("Max", "Where"), (0.01, 0.1, 0.2)),
    "Clip": (1 / 6, 0.2),
}
_SQUASHING = ("Exp", "Sigmoid", "Tanh", "Softplus", "Abs", "Clip")  # what keeps a temperature or a gate in its range
_DAMPING = -5  # added to a score, this leaves less than a hundredth of it after a softmax
_SILENCING = -100  # and this leaves nothing
_UNLEARNABLE = -1e9  # no training reaches such a value
_EPSILON = 1e-3  # the largest that formulas have

# What a value is on the way through a layer: a product that awaits its bias, a whole layer's result, or normalised.
_Stage: TypeAlias = Literal["product", "layer", "normalised"] | None


class Role(IntEnum):
    """What a tensor is to the model. If it has several uses, the highest role counts."""

    LITERAL = 0  # a number in a formula
    OPEN = 1  # the file does not say
    BUFFER = 2
    WEIGHT = 3


class Damage(NamedTuple):
    """Something that training needs, and the export has lost."""

    what: str
    remedy: str
    tensors: Collection[str] = ()  # it does no harm if these are frozen. Without any, it always does


@dataclass
class Survey:
    """What a file says of its float initializers."""

    roles: dict[str, Role]
    patterned: set[str] = field(default_factory=set)  # masks and position codes, and what looks like them
    on_input: set[str] = field(default_factory=set)  # those that meet the data before any layer does
    aliases: dict[str, list[str]] = field(default_factory=dict)  # what the user knows a renamed tensor as
    vanished: list[str] = field(default_factory=list)  # parameters that have no tensor any more
    damage: list[Damage] = field(default_factory=list)

    def having(self, *roles: Role) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]


def survey(flow: Dataflow) -> Survey:
    """Give each float initializer a role: first by the nodes that use it, then by its values."""
    values = {name: flow.model.initializer(name) for name in flow.floats}
    found = Survey(dict.fromkeys(values, Role.LITERAL))
    uses = defaultdict[str, set[str]](set)  # the operators that each tensor reaches
    past_a_layer = flow.downstream(node.output[0] for node in flow.nodes if flow.sources_of(_learnt_inputs(node)))
    stages = _stages(flow)
    for node in flow.nodes:
        data = [name for name in operands(node) if name in flow.varying]
        for position, value in enumerate(node.input):
            if value not in operands(node):
                continue
            for name in flow.sources[value]:
                uses[name].add(node.op_type)
                role = Role.LITERAL
                if position in LEARNT.get(node.op_type, ()):
                    role = _role_in_layer(node, position, values[name], is_alone=len(flow.sources[value]) == 1)
                elif node.domain and position in _ADDED.get(node.op_type, ()):
                    uses[name].add("Add")
                    role = Role.OPEN
                elif node.op_type in ("Loop", "Scan"):  # what its body does with a tensor may count for more
                    role = Role.LITERAL if is_uniform(values[name]) else Role.OPEN
                elif data and node.op_type in _AMBIGUOUS:
                    stage, is_input = stages.get(data[0]), past_a_layer.isdisjoint(data)
                    role = _role_beside_data(flow, node, value, values[name], stage, is_input)
                    if is_input and stage is None:
                        found.on_input.add(name)
                found.roles[name] = max(found.roles[name], role)
    for name, array in values.items():
        if (patterned := _role_by_pattern(name, array, found.roles[name], uses[name])) is not None:
            found.roles[name] = patterned
            found.patterned.add(name)
    _leave_combined_weights_open(flow, found)
    return found


def _leave_combined_weights_open(flow: Dataflow, found: Survey) -> None:
    """Of a gain and a variance that are multiplied into one factor, say, only one is learnt."""
    for node in flow.nodes:
        if node.op_type in _ARITHMETIC and node.output[0] not in flow.varying:
            parts = [{name for name in flow.sources[x] if found.roles[name] == Role.WEIGHT} for x in node.input]
            if all(parts) and parts[0] != parts[-1]:
                found.roles.update(dict.fromkeys(parts[0] | parts[-1], Role.OPEN))


def is_uniform(values: Data) -> bool:
    return bool((values == values.flat[0]).all())


def is_vector(values: Data) -> bool:
    return values.squeeze().ndim <= 1


def is_sparse(values: Data) -> bool:
    return 0 < int(np.count_nonzero(values)) < 0.75 * values.size


def _learnt_inputs(node: onnx.NodeProto) -> list[str]:
    return [name for position, name in enumerate(node.input) if position in LEARNT.get(node.op_type, ())]


def _role_in_layer(node: onnx.NodeProto, position: int, values: Data, is_alone: bool) -> Role:
    """The role of a tensor in one of a node's learnt inputs. `is_alone` says that no other tensor goes into it."""
    if values.size == 1 and not (values.ndim and is_alone):
        return Role.LITERAL if _is_round(values.item()) else Role.OPEN
    is_lookup = node.op_type == "Gather" and values.ndim == 1
    is_adjacency = node.op_type in ("MatMul", "Einsum") and position == 0 and is_sparse(values)
    return Role.OPEN if is_lookup or is_adjacency else Role.WEIGHT


def _role_beside_data(
    flow: Dataflow, node: onnx.NodeProto, value: str, values: Data, stage: _Stage, is_input: bool
) -> Role:
    """The role of a tensor that meets the data outside a layer, through the node's input `value`."""
    op = node.op_type
    if op not in _ARITHMETIC:  # such as a class token, but not the zeros that an LSTM starts from
        is_start = op != "Concat" and is_uniform(values)
        return Role.LITERAL if values.size == 1 or is_start else Role.OPEN
    if is_input and stage is None and op in ("Sub", "Div"):
        return Role.BUFFER
    if values.size > 1:
        is_bias = stage == "product" and op in ("Add", "Sum")
        return Role.WEIGHT if is_vector(values) and (is_bias or stage == "normalised") else Role.OPEN
    if op == "Add" and any(_has_one_feature(flow, name) for name in node.input):
        return Role.WEIGHT
    return Role.LITERAL if is_input or _is_of_a_formula(flow, node, value, values.item()) else Role.OPEN


def _is_of_a_formula(flow: Dataflow, node: onnx.NodeProto, value: str, number: float) -> bool:
    """Whether a number is a formula's constant. Being round is not enough: a temperature starts at 1, a gate at 0."""
    producer = flow.producers.get(value)
    if producer is not None and producer.op_type != "Expand":  # Expand makes a recurrent layer's first state
        producer = flow.producers.get(flow.unviewed(value))
    if producer is not None:
        return producer.op_type not in _SQUASHING and _is_round(number)
    is_factor = node.op_type == "Mul" or (node.op_type == "Div" and node.input[0] != value)
    if not is_factor:
        return number != 0 and _is_round(number)
    factor = 1 / number if node.op_type == "Div" and number else number
    near = _formula_around(flow, node)
    known = (-1, *_GELU, *(x for other in near for x in _FACTORS.get(other.op_type, ())))
    if factor <= _SILENCING or any(math.isclose(factor, x, rel_tol=1e-4) for x in known):
        return True
    before = {flow.producers[x].op_type for x in map(flow.unviewed, node.input) if x in flow.producers}
    if factor > 1:
        return "Gather" in before and _is_round(factor)  # the root of an embedding's width
    is_attention = any(x.op_type in ("MatMul", "Einsum") and flow.varying.issuperset(x.input) for x in near)
    # Queries and keys may each take the root of the scale.
    return _EPSILON < factor < 1 and (is_attention or "ReduceSum" in before) and _is_round(factor**2)


def _formula_around(flow: Dataflow, node: onnx.NodeProto, reach: int = 3) -> list[onnx.NodeProto]:
    """The nodes within `reach` arithmetic operations of this one. Views do not count towards the distance."""
    near = {id(node): node}
    queue = deque([(node, 0)])
    while queue:
        current, distance = queue.popleft()
        if distance == reach or current.op_type not in (*_ARITHMETIC, *VIEWS):
            continue
        producers = [flow.producers[x] for x in operands(current) if x in flow.varying and x in flow.producers]
        for other in (*producers, *flow.readers[current.output[0]]):
            if id(other) not in near:
                near[id(other)] = other
                queue.append((other, distance if other.op_type in VIEWS else distance + 1))
    return list(near.values())


def _has_one_feature(flow: Dataflow, value: str) -> bool:
    """Whether a single number that is added to it is its bias, rather than the 3 of a hard swish."""
    node = flow.producers.get(value)
    if node is None or node.op_type not in ("MatMul", "Gemm", "Conv") or node.input[1] not in flow.model.initializers:
        return False
    sizes = flow.model.initializers[node.input[1]].dims
    output_axis = 0 if node.op_type == "Conv" or attribute(node, "transB") else -1
    return bool(len(sizes) < 2 or sizes[output_axis] == 1)


def _is_round(number: float) -> bool:
    """Whether formulas have such numbers: an epsilon, a whole number, its root, or their reciprocals."""
    size = abs(number)
    if not _EPSILON * 1.001 < size < math.inf:  # with room for the rounding to float32
        return True
    square = max(size, 1 / size) ** 2
    return math.isclose(square, round(square), rel_tol=1e-5)


def _stages(flow: Dataflow) -> dict[str, _Stage]:
    stages: dict[str, _Stage] = {}
    for node in flow.nodes:
        op, result = node.op_type, node.output[0]
        if result not in flow.varying:
            continue
        given = [stages.get(name) for name in operands(node)]
        if op in _PRODUCTS and flow.sources_of(node.input):
            stages[result] = "layer" if any(node.input[2:]) else "product"
        elif op in _NORMS or (op in ("Mul", "Div", "Reciprocal", "Neg", "Max", "Clip") and "normalised" in given):
            stages[result] = "normalised"
        elif op in ("Add", "Sum") and "product" in given:
            stages[result] = "product" if flow.varying.issuperset(node.input) else "layer"
        elif op in VIEWS:
            stages[result] = given[0]
    return stages


def _role_by_pattern(name: str, values: Data, role: Role, uses: Collection[str]) -> Role | None:
    """The role of a tensor whose values were not drawn or learnt. None for all others."""
    is_named_so = role != Role.WEIGHT and name.lower().endswith("mask")
    if not np.isfinite(values).all() or is_named_so or ("Trilu" in uses and is_uniform(values)):
        return Role.BUFFER
    nonzero = values[values != 0]
    is_two_valued = 0 < nonzero.size < values.size and is_uniform(nonzero)  # zero, and one other value
    is_multiplied = "Mul" in uses or "Where" in uses
    if is_vector(values):  # a fresh LSTM's bias has zeros and ones too, but is added
        if not is_two_valued or not (is_multiplied or nonzero[0] <= _DAMPING):
            return None
        return Role.BUFFER if nonzero[0] == 1 or nonzero[0] <= _SILENCING or role == Role.LITERAL else Role.OPEN
    is_kernel = role == Role.WEIGHT and any(op in uses for op in _PRODUCTS)
    is_position_code = (not is_kernel and _is_sinusoid(values)) or (role != Role.WEIGHT and _is_ramp(values))
    if values.min() <= _UNLEARNABLE or is_position_code:
        return Role.BUFFER
    if is_two_valued and (is_multiplied or role == Role.LITERAL or nonzero[0] <= _SILENCING or "Add" in uses):
        return Role.BUFFER
    table = values.squeeze()
    is_diagonal_kernel = is_kernel and table.ndim == 2 and np.array_equal(table != 0, np.eye(*table.shape))
    if "LSTM" in uses or is_diagonal_kernel:
        return None
    is_triangular = nonzero.size > 0 and not (np.triu(table, 1).any() and np.tril(table, -1).any())
    return Role.OPEN if is_two_valued or (is_triangular and role != Role.LITERAL) else None


def _is_ramp(values: Data) -> bool:
    """Whether most of each row rises or falls evenly, as ALiBi's distances do."""
    differences = np.diff(values.squeeze())
    is_even = np.isclose(differences[..., 1:], differences[..., :-1], rtol=1e-3, atol=0) & (differences[..., 1:] != 0)
    return bool(is_even.sum() > max(is_even.size / 2, 3))


def _is_sinusoid(values: Data) -> bool:
    """Whether each column is a sine or a cosine of the row's number, so that neighbours add up to a multiple of it."""
    table = values.squeeze()
    if table.ndim != 2 or len(table) < 4 or not np.isin(table[0], (0, 1)).all() or is_uniform(table):
        return False
    middle, neighbours = table[1:-1], table[:-2] + table[2:]
    factors = (middle * neighbours).sum(0) / np.maximum((middle * middle).sum(0), 1e-30)
    return bool(np.allclose(neighbours, factors * middle, atol=2e-3 * np.abs(table).max()))
