"""Files from PyTorch's default exporter, which labels each tensor's kind, and each node with the call it came from."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcl.errors import abridged
from onnxcl.importer.editing import NodeBuilder, attribute, set_attribute
from onnxcl.importer.model import weights_of
from onnxcl.metadata import STOP_GRADIENT
from onnxcl.training.onnx.dataflow import Dataflow
from onnxcl.training.onnx.exporters.pytorch import TORCH_EXPORT, Torch, transposed
from onnxcl.training.onnx.roles import Damage, Role, Survey, is_uniform, is_vector
from onnxcl.training.source import Owner

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE_ENTRY = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", re.MULTILINE)
_CALL = re.compile(r"(%\w+) .*?target=torch\.ops\.aten\.(\w+)[\w.]*\]\(args = \((.*)\), kwargs", re.DOTALL)
_REMEDY = f"Export it with {TORCH_EXPORT}."
_ALTERED = ".folded"  # ends the name of a parameter whose values are no longer the module's
_TRAINING_NORM = "_native_batch_norm_legit_functional"
# For a function of PyTorch's and a node of its export: the argument that each input of the node holds.
_ARGUMENTS = {
    ("linear", "Gemm"): {1: 1, 2: 2},
    ("linear", "MatMul"): {1: 1},
    ("linear", "Add"): {1: 2},
    ("addmm", "Gemm"): {1: 2, 2: 0},
    ("embedding", "Gather"): {0: 0},
    ("layer_norm", "LayerNormalization"): {1: 2, 2: 3},
    ("group_norm", "Mul"): {1: 2},
    ("group_norm", "Add"): {1: 3},
    ("instance_norm", "InstanceNormalization"): {1: 1, 2: 2},
    ("rms_norm", "Mul"): {1: 2},
    ("rms_norm", "RMSNormalization"): {1: 2},
    ("prelu", "PRelu"): {1: 1},
    **{(op.lower(), op): {0: 0, 1: 1} for op in ("Add", "Sub", "Mul", "Div", "MatMul")},
    **{(f"conv{rank}d", "Conv"): {1: 1, 2: 2} for rank in (1, 2, 3)},
    **{(f"conv_transpose{rank}d", "ConvTranspose"): {1: 1, 2: 2} for rank in (1, 2, 3)},
    **{
        (function, "BatchNormalization"): {1: 1, 2: 2, 3: 3, 4: 4}
        for function in (_TRAINING_NORM, "_native_batch_norm_legit_no_training")
    },
}
# Values are named after the functions that made them. These only move numbers, or give a size.
_SPLITS = {"split", "split_with_sizes", "chunk", "unbind"}
_REPEATS = {"expand", "embedding", "index"}
_MOVES = {"val", "slice", "select", "getitem", "view", "squeeze", "unsqueeze", "t", "transpose", "permute", "clone"}
_MOVES |= {"arange", "zeros", *_SPLITS, *_REPEATS}


class _Call(NamedTuple):
    """The call of PyTorch's that a node came from."""

    result: str = ""
    function: str = ""  # such as "linear"
    arguments: tuple[str, ...] = ()  # as text. A tensor is "%NAME"
    tensors: tuple[str, ...] = ()  # also those in lists

    def argument(self, position: int) -> str:
        return self.arguments[position] if position < len(self.arguments) else ""


def is_labelled(proto: onnx.ModelProto) -> bool:
    return bool(_SIGNATURE_ENTRY.search(_metadata(proto.graph.metadata_props, _SIGNATURE)))


class Dynamo(Torch):
    """Its optimiser merges, transposes, folds and drops tensors. One that it has changed loses its label."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__(proto)
        graph = proto.graph
        signature = _SIGNATURE_ENTRY.findall(_metadata(graph.metadata_props, _SIGNATURE))
        self._names = {f"%{argument}": name for argument, _, name in signature}  # the module's, for a call's
        self._kinds = {name: kind for _, kind, name in signature}
        notes = {value.name: value.metadata_props for value in (*graph.input, *graph.value_info)}
        # The tensors that the file holds just as the module did.
        self._intact = {name for name in self._stored if name in self._kinds and _metadata(notes.get(name, ()), _KIND)}
        self._folded_from = defaultdict[str, list[str]](list)
        for name in self._stored:
            self._folded_from[name] = re.findall(r"'([^']*)'", _metadata(notes.get(name, ()), _FOLDED_FROM))

    def restore(self) -> None:
        super().restore()
        graph = self.proto.graph
        for node in graph.node:
            self._restore_zero_bias(node)
            if node.op_type == "BatchNormalization" and _call_of(node).function == _TRAINING_NORM:
                set_attribute(node, "training_mode", 1)
        for tensor in graph.initializer:
            if tensor.name in self._kinds and tensor.name not in self._stored:
                self._intact.add(tensor.name)
                label = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                label.metadata_props.add(key=_KIND, value=self._kinds[tensor.name])
                graph.value_info.append(label)  # for when the trained file is trained again
        slice_splits(graph)

    def _owner(self, node: onnx.NodeProto, position: int, written: str) -> Owner | None:
        call = _call_of(node)
        arguments = _ARGUMENTS.get((call.function, node.op_type), {})
        name = self._names.get(call.argument(arguments[position])) if position in arguments else None
        if name is not None and (name in self._intact or name not in self._stored):
            if written in self._intact:
                return Owner(name)
            if self._folded_from[written] and (call.function, node.op_type) == ("linear", "MatMul"):
                return Owner(name, transposed)
            if self._folded_from[written] and call.function in ("group_norm", "prelu"):
                return Owner(name, np.ravel)
        if written in self._intact:
            is_restored = node.output[0].startswith(f"{written} as ")  # when an earlier Trainer opened the file
            is_meant = is_restored or written in map(self._names.get, call.tensors)
            if self._is_optimised and not is_meant and is_uniform(weights_of(self._stored[written])):
                self._merged.append(written)
            return Owner(written)
        if written in self._kinds:
            return Owner(written + _ALTERED)
        origins = sorted(self._intact.intersection(self._folded_from[written]))
        return self._tied_to(written, origins) if origins else None

    def _restore_zero_bias(self, node: onnx.NodeProto) -> None:
        """The optimiser drops a bias that is still zero."""
        call, graph = _call_of(node), self.proto.graph
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm") or not call.function.startswith(("conv", "linear")):
            return
        kernel, bias = (self._names.get(call.argument(n), "") for n in (1, 2))
        if bias and node.input[1:] == [kernel]:
            stored = {tensor.name: tensor for tensor in graph.initializer}
            if bias not in stored:
                values = weights_of(stored[kernel])
                size = values.shape[1] * attribute(node, "group", 1) if "Transpose" in node.op_type else len(values)
                graph.initializer.append(numpy_helper.from_array(np.zeros(size, values.dtype), bias))
            node.input.append(bias)

    def amend(self, flow: Dataflow, found: Survey) -> None:
        found.vanished = [x for x, kind in self._kinds.items() if kind == "PARAMETER" and x not in self._intact]
        carriers = self._carriers(flow, found)
        carrying = {name for tensors in carriers.values() for name in tensors}
        for name in found.roles:
            if name in self._intact and self._kinds[name] != "PARAMETER":
                found.roles[name] = Role.BUFFER
            elif name in self._intact or name in carrying:
                # Nothing shows requires_grad=False, with which a mask is often made a parameter.
                found.roles[name] = Role.OPEN if name in found.patterned else Role.WEIGHT
            else:
                found.roles[name] = Role.LITERAL
        lost = {
            parameter: tensors
            for parameter, tensors in carriers.items()
            if parameter in self._intact or not self._is_only_rearranged(flow, parameter, tensors)
        }
        what = f"the export has folded or merged {abridged(lost)} into other tensors"
        if any(f"{name.removesuffix('.weight')}.running_var" in self._kinds for name in lost):
            what = f"the export has folded batch norm away, and with it changed or dropped {abridged(lost)}"
        found.damage += [Damage(what, _REMEDY, tensors) for tensors in lost.values()]
        found.damage += self._dropped(flow, found, [name for name in found.vanished if name not in carriers])

    def _carriers(self, flow: Dataflow, found: Survey) -> dict[str, set[str]]:
        """For each parameter that the model uses but does not hold as it was, the tensors that it has gone into."""
        carriers = {name: {name} for name in self._merged if self._kinds[name] == "PARAMETER"}
        for name in found.roles:
            if name in self._intact:
                continue
            origins = [name.removesuffix(_ALTERED), *self._folded_from[name]]
            # Zeros or ones may only have taken their size from a parameter.
            values = flow.model.initializer(name)
            is_filler = is_uniform(values) and values.size > 1
            found.aliases[name] = [
                x for x in origins if x in found.vanished or (self._kinds.get(x) == "PARAMETER" and not is_filler)
            ]
            for origin in found.aliases[name]:
                carriers.setdefault(origin, set()).add(name)
        untraced = set(found.vanished) - carriers.keys()
        for node in flow.nodes:
            for name in untraced.intersection(map(self._names.get, _call_of(node).tensors)):
                made = flow.sources_of(node.input) - self._intact
                carriers.setdefault(name, set()).update(x for x in made if found.roles[x] != Role.LITERAL)
        return carriers

    def _is_only_rearranged(self, flow: Dataflow, parameter: str, carriers: Collection[str]) -> bool:
        """Whether the carriers hold the parameter's numbers unchanged and once each, so that they train as it would."""
        if not carriers or not all(parameter in self._folded_from[name] for name in carriers):
            return False
        values = (x for name in carriers for x in (name, *self._folded_from[name]) if x not in self._kinds)
        functions = {re.sub(r"_\d+$", "", name) for name in values}
        if not functions <= _MOVES:
            return False
        arrays = [flow.model.initializer(name) for name in carriers]
        may_repeat = functions & _REPEATS and not is_vector(arrays[0])
        may_overlap = len(arrays) > 1 and not functions & _SPLITS
        if not (may_repeat or may_overlap):
            return True
        numbers = np.concatenate(arrays, axis=None)
        return np.unique(numbers).size > 0.9 * numbers.size  # a few random numbers are equal by chance

    def _dropped(self, flow: Dataflow, found: Survey, untraced: list[str]) -> Iterable[Damage]:
        """What the module did in training, and the file does not."""
        calls = [(node, _call_of(node)) for node in flow.nodes]
        for node, call in calls:
            if call.function == "instance_norm" and call.argument(3) in self._names:
                what = f"the moving statistics of the instance norm {call.result[1:]!r} cannot move"
                yield Damage(what, "Export the module with track_running_stats=False.")
            is_of_a_buffer = any(found.roles[name] == Role.BUFFER for name in flow.sources_of(node.input))
            detached = [x[1:] for x in call.tensors if re.fullmatch(r"%detach(_\d+)?", x)]
            if self._is_optimised and not is_of_a_buffer and any(x not in flow.readers for x in detached):
                yield Damage(f"the export has dropped a detach before {node.output[0]!r}", _REMEDY)
        # A factor of 1 or a term of 0 goes without a trace, as does a parameter that is tied or unused.
        named = {x for node, call in calls for x in (*call.tensors, f"%{node.output[0]}")}
        skipped = named - {call.result for _, call in calls} - {f"%{name}" for name in self._stored}
        bare = [name for name in untraced if not name.endswith((".weight", ".bias"))]
        if bare and any(re.fullmatch(r"%(add|sub|mul|div)(_\d+)?", name) for name in skipped):
            yield Damage(f"the export has dropped {abridged(bare)}", _REMEDY)

    def hold_gradients(self, training: onnx.ModelProto) -> None:
        super().hold_gradients(training)
        for node in training.graph.node:
            if _call_of(node).function == "detach":
                node.metadata_props.add(key=STOP_GRADIENT, value="1")

    def _padding_row(self, flow: Dataflow, lookup: onnx.NodeProto) -> int | None:
        call = _call_of(lookup)
        return int(call.argument(2)) if call.function == "embedding" and call.argument(2).isdecimal() else None


def slice_splits(graph: onnx.GraphProto) -> None:
    """Without the optimiser a split gives a sequence, which a training step cannot hold. Slice each part out."""
    splits = {node.output[0]: node for node in graph.node if node.op_type == "SplitToSequence"}
    for number, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "SequenceAt" and node.input[0] in splits:
            replacements = _part_of(splits[node.input[0]], index=node.input[1], result=node.output[0])
            del graph.node[number]
            for replacement in reversed(replacements):
                graph.node.insert(number, replacement)


def _part_of(split: onnx.NodeProto, index: str, result: str) -> list[onnx.NodeProto]:
    builder, axis, function = NodeBuilder(result), attribute(split, "axis"), _call_of(split).function
    if function == "unbind":
        builder.add("Gather", split.input[0], index, axis=axis, result=result)
        return builder.nodes
    whole, sizes = split.input[0], split.input[1]
    zero, one = builder.constant(np.array([0])), builder.constant(np.array([1]))
    place = builder.add("Reshape", index, one)
    if function in ("split", "unsafe_split"):  # into parts of one size
        size, end = sizes, builder.add("Mul", builder.add("Add", place, one), sizes)
    else:
        ends = builder.add("CumSum", sizes, builder.add("Squeeze", zero))
        size, end = builder.add("Gather", sizes, place), builder.add("Gather", ends, place)
    start = builder.add("Sub", end, size)
    builder.add("Slice", whole, start, end, builder.constant(np.array([axis])), result=result)
    return builder.nodes


def _call_of(node: onnx.NodeProto) -> _Call:
    """Parsed from the node's metadata. Blank if it has none."""
    text = _metadata(node.metadata_props, "pkg.torch.onnx.fx_node")
    if (found := _CALL.match(text)) is None:
        return _Call()
    result, function, listed = found.groups()
    arguments = re.findall(r"\[[^]]*\]|[^, ]+", listed)  # a list in brackets is one argument
    tensors = re.findall(r"%\w+", text[found.start(3) :])
    return _Call(result, function, tuple(arguments), tuple(tensors))


def _metadata(metadata: Iterable[onnx.StringStringEntryProto], key: str) -> str:
    return next((entry.value for entry in metadata if entry.key == key), "")
