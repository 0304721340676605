"""A program placed on a PyTorch device, with its inputs, ready to be called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from onnxcl.bench.peers.torch.program import FUNCTIONS, Call, Program, as_tensor
from onnxcl.bench.peers.torch.rewrites import flatten_channels_first, rewrite
from onnxcl.graph.dtypes import Data

_VIEWS = ("Expand", "Gather", "Reshape", "Slice", "Transpose", "Unsqueeze")  # may share their input's memory
_IN_PLACE = ("Add", "Clip", "Relu", "silu")


@dataclass(frozen=True)
class Style:
    """The choices that only a measurement can make."""

    channels_last: bool = False
    crop: bool = False  # for convolutions that pad unevenly


def styles(program: Program) -> list[Style]:
    convolutions = [call for call in program.calls.values() if call.op == "Conv"]
    layouts = (False, True) if convolutions else (False,)
    crops = (False, True) if any(map(_pads_unevenly, convolutions)) else (False,)
    return [Style(layout, crop) for layout in layouts for crop in crops]


class Network:
    def __init__(
        self, program: Program, feed: Mapping[str, Data], device: torch.device, floats: torch.dtype, style: Style
    ) -> None:
        self._device, self._floats = device, floats
        self._format = torch.channels_last if style.channels_last else torch.contiguous_format
        if not style.channels_last:
            program = rewrite(program, flatten_channels_first)
        self._program = program
        values = program.constants | {name: as_tensor(x) for name, x in feed.items()}
        readers = {x: call for call in program.calls.values() for x in call.inputs}
        self._given = {name: self._place(x, readers.get(name)) for name, x in values.items()}
        self._fed = list(feed)
        self.inputs = [self._given.pop(name) for name in feed]
        self.calls = self._specialise(style)
        last_reader = {x: name for name, call in self.calls.items() for x in call.inputs if x not in program.outputs}
        self._last_uses = {
            name: {x for x in call.inputs if last_reader.get(x) == name} for name, call in self.calls.items()
        }

    def __call__(self) -> list[Tensor]:
        with torch.inference_mode():
            return self.run(self.inputs)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = self._given | dict(zip(self._fed, inputs, strict=True))
        for name, call in self.calls.items():
            values[name] = FUNCTIONS[call.op](*(values[x] for x in call.inputs), **call.attributes)
            # Freed as early as in a module's forward, so that the allocator hands out memory that is in the cache.
            for x in self._last_uses[name]:
                del values[x]
        return [values[name] for name in self._program.outputs]

    def _place(self, x: Tensor, reader: Call | None) -> Tensor:
        """On the device, in the type and the layout that its reader wants."""
        x = x.to(self._device)
        if x.dtype == torch.float32 and self._floats != torch.float32:
            # A mask's "most negative number" must stay finite, since it is multiplied by zero.
            limits = torch.finfo(self._floats)
            x = x.clamp(limits.min, limits.max).to(self._floats)
        if x.ndim != 4 or reader is None or reader.op not in ("Conv", "Transpose"):
            return x.contiguous()
        perm = list(reader.attributes.get("perm", range(4)))
        seen = x.permute(perm)
        # Not `contiguous`, which leaves the strides of a 1 × 1 kernel saying channels-first.
        laid_out = torch.empty_like(seen, memory_format=self._format).copy_(seen)
        return laid_out.permute([perm.index(axis) for axis in range(4)])

    def _specialise(self, style: Style) -> dict[str, Call]:
        program, uses = self._program, self._program.uses()
        calls: dict[str, Call] = {}

        def can_overwrite(x: str, result: str) -> bool:
            # A cropped result has gaps. Writing its activation elsewhere closes them at no cost.
            owns_memory = x in calls and calls[x].op not in _VIEWS and not calls[x].attributes.get("crop")
            return owns_memory and uses[x] == 1 and program.shape(x) == program.shape(result)

        for name, call in program.calls.items():
            if call.op == "Conv" and _pads_unevenly(call):
                call = call.with_attributes(crop=style.crop)
            elif call.op == "Cast":
                call = call.with_attributes(floats=self._floats)
            elif call.op in _IN_PLACE:
                for inputs in (call.inputs, call.inputs[::-1]):
                    if can_overwrite(inputs[0], name):
                        call = replace(call, inputs=inputs).with_attributes(inplace=True)
                        break
            calls[name] = call
        return calls


def _pads_unevenly(conv: Call) -> bool:
    pads = list(conv.attributes.get("pads", ()))
    return pads[:2] != pads[2:]
