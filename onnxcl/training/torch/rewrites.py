"""What PyTorch's functions mean in training and its ONNX exporter would lose, spelled out while a module is traced."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from onnxcl.errors import UnsupportedError
from onnxcl.metadata import STOP_GRADIENT

_DETACHING = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)
_REFUSED = {
    torch.Tensor.register_hook: "Use a formula with detach instead.",
    torch.Tensor.detach_: "Use detach instead.",
    torch.Tensor.requires_grad_: "Set requires_grad before training.",
    torch.Tensor.backward: "Return the loss instead.",
    torch.autograd.grad: "Return the loss instead.",
    torch.batch_norm: "Call torch.nn.functional.batch_norm instead.",
    torch.embedding: "Call torch.nn.functional.embedding instead.",
    torch._pack_padded_sequence: "Run the padded batch, and mask the results.",
}
_REFUSED_ARGUMENTS = {
    functional.embedding: ("max_norm", "scale_grad_by_freq"),
    functional.embedding_bag: ("max_norm", "scale_grad_by_freq"),
}


class Rewrites(TorchFunctionMode):
    def __init__(self, traced: Mapping[int, Any]) -> None:
        """`traced` stands in for the module's tensors, by their `id`, where it holds them in a list or a closure."""
        super().__init__()
        self._traced = traced
        self._stopped: list[tuple[Any, int]] = []  # each with its version
        self.read: dict[int, Any] = {}  # every argument, by its `id`

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function in _REFUSED:
            raise UnsupportedError(
                f"The module calls {function.__name__}, which cannot be traced. {_REFUSED[function]}"
            )
        args, kwargs = tree_map_only(torch.Tensor, self._argument, (args, dict(kwargs or {})))
        if function in _DETACHING:
            return self._stop(args[0])
        if function == torch.Tensor.data.__set__:
            return self._stop(args[0]).copy_(self._stop(args[1]))
        if function not in (
            functional.batch_norm,
            functional.instance_norm,
            functional.cross_entropy,
            *_REFUSED_ARGUMENTS,
        ):
            return function(*args, **kwargs)
        call = inspect.signature(function).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        for name in _REFUSED_ARGUMENTS.get(function, ()):
            if given[name] is not None and given[name] is not False:
                raise UnsupportedError(
                    f"The module's {function.__name__} has {name}, which cannot be trained. Unset it."
                )
        if function is functional.instance_norm and given["use_input_stats"] and given["running_mean"] is not None:
            raise UnsupportedError("An instance norm has track_running_stats, which cannot be trained. Unset it.")
        if function is functional.embedding_bag:
            return _embedding_bag(given)
        if function is functional.cross_entropy:
            return _cross_entropy(given)
        if function is functional.batch_norm and given["training"]:
            return self._batch_norm(given)
        if function is functional.batch_norm:  # the momentum may be a tensor, and is not used
            given["momentum"] = 0.0
        result = function(*call.args, **call.kwargs)
        if function is functional.embedding and given["padding_idx"] is not None:
            is_padding = given["input"] == given["padding_idx"] % given["weight"].shape[0]
            return torch.where(is_padding.unsqueeze(-1), self._stop(result), result)
        return result

    def check(self, outputs: Iterable[Any]) -> None:
        """Refuses what a graph of the forward pass does not show."""
        if any(x._version != version for x, version in self._stopped):
            raise UnsupportedError(
                "The module changes a trained parameter or a result in place, through detach, .data or no_grad. "
                "Change a clone instead, or use torch.nn.utils.parametrize."
            )
        pending, seen = [x.grad_fn for x in outputs], set()
        while pending:
            if (node := pending.pop()) is None or node in seen:
                continue
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction) and "onnx_symbolic" not in node.name():
                raise UnsupportedError(
                    f"The module has a backward pass of its own, {node.name()}. Remove its backward hooks and "
                    "gradient checkpointing, and write an autograd.Function as a formula with detach."
                )

    def _argument(self, x: Any) -> Any:
        self.read[id(x)] = x
        x = self._traced.get(id(x), x)
        return x if torch.is_grad_enabled() else self._stop(x)

    def _stop(self, x: Any) -> Any:
        if not x.requires_grad:
            return x
        notes = {STOP_GRADIENT: "1"}
        stopped = torch.onnx.ops.symbolic("Identity", [x.detach()], dtype=x.dtype, shape=x.shape, metadata_props=notes)
        self._stopped.append((stopped, stopped._version))
        return stopped

    def _batch_norm(self, given: Mapping[str, Any]) -> Any:
        x, momentum = given["input"], given["momentum"]
        channels, count = x.shape[1], math.prod([x.shape[0], *x.shape[2:]])
        zeros, ones = x.new_zeros(channels), x.new_ones(channels)
        gain = ones if given["weight"] is None else given["weight"]
        bias = zeros if given["bias"] is None else given["bias"]
        if given["running_mean"] is None:  # spelled out, since inference needs it too, and few runtimes can train
            axes, shape = [0, *range(2, x.ndim)], [channels, *[1] * (x.ndim - 2)]
            centred = x - x.mean(axes, keepdim=True)
            deviation = ((centred * centred).mean(axes, keepdim=True) + given["eps"]).sqrt()
            return centred / deviation * gain.reshape(shape) + bias.reshape(shape)
        # With ONNX's momentum at zero, the further outputs are the batch's own statistics.
        y, mean, variance = torch.onnx.ops.symbolic_multi_out(
            "BatchNormalization",
            [x, gain, bias, x.new_zeros(channels), x.new_zeros(channels)],
            {"epsilon": float(given["eps"]), "momentum": 0.0, "training_mode": 1},
            dtypes=[x.dtype] * 3,
            shapes=[x.shape, [channels], [channels]],
        )
        size = torch.full((), count, dtype=x.dtype)
        unbiased = self._stop(variance) * (size / (size - 1))
        for running, new in ((given["running_mean"], self._stop(mean)), (given["running_var"], unbiased)):
            running.copy_(running * (1 - momentum) + new * momentum)
        return y


def _embedding_bag(given: Mapping[str, Any]) -> Any:
    """The exporter loops over a sequence of bags. Here each token is sent to its bag."""
    tokens, table, offsets, mode = given["input"], given["weight"], given["offsets"], given["mode"]
    places = torch.arange(tokens.numel())
    if tokens.ndim == 2:
        count, bags = tokens.shape[0], places // tokens.shape[1]
    else:
        count, bags = offsets.shape[0] - given["include_last_offset"], (places[:, None] >= offsets).sum(1) - 1
    tokens = tokens.flatten()
    if given["padding_idx"] is not None:  # which goes to a bag after the last, as do tokens beyond the last offset
        bags = torch.where(tokens == given["padding_idx"] % table.shape[0], count, bags)
    rows = functional.embedding(tokens, table)
    if given["per_sample_weights"] is not None:
        rows = rows * given["per_sample_weights"].reshape(-1, 1)
    targets = bags[:, None].expand(rows.shape)
    sizes = rows.new_zeros(count + 1).scatter_add(0, bags, rows.new_ones(rows.shape[0]))[:count, None]
    if mode == "max":
        peaks = rows.new_full((count + 1, rows.shape[1]), -math.inf).scatter_reduce(0, targets, rows, "amax")
        return torch.where(sizes > 0, peaks[:count], 0)
    sums = rows.new_zeros(count + 1, rows.shape[1]).scatter_add(0, targets, rows)[:count]
    return sums / sizes.clamp(min=1) if mode == "mean" else sums


def _cross_entropy(given: Mapping[str, Any]) -> Any:
    """The exporter ignores label smoothing, and takes no probabilities for targets."""
    scores, target, smoothing = given["input"], given["target"], given["label_smoothing"]
    if not (smoothing or target.is_floating_point()):
        return functional.cross_entropy(**given)
    if given["size_average"] is not None or given["reduce"] is not None:
        raise UnsupportedError("The cross-entropy has size_average or reduce. Give it a reduction instead.")
    axis = min(1, scores.ndim - 1)
    classes = scores.shape[axis]
    weight = scores.new_ones(classes) if given["weight"] is None else given["weight"]
    costs = -scores.log_softmax(axis) * weight.reshape(classes, *[1] * (scores.ndim - 2))
    if target.is_floating_point():
        losses = (costs * (target * (1 - smoothing) + smoothing / classes)).sum(axis)
        counts = torch.ones_like(losses)
    else:
        is_kept = target != given["ignore_index"]
        exact = functional.cross_entropy(**{**given, "label_smoothing": 0.0, "reduction": "none"})
        losses = exact * (1 - smoothing) + torch.where(is_kept, costs.mean(axis), 0) * smoothing
        counts = torch.where(is_kept, weight[torch.where(is_kept, target, 0)], 0)
    if given["reduction"] == "none":
        return losses
    return losses.sum() / counts.sum() if given["reduction"] == "mean" else losses.sum()
