"""A program placed on a PyTorch device, with its inputs, ready to be called."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from onnxcl.bench.peers.torch.program import FUNCTIONS, Program, Step, as_tensor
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
    convolutions = [step for step in program.steps.values() if step.op == "Conv"]
    layouts = (False, True) if convolutions else (False,)
    crops = (False, True) if any(map(_pads_unevenly, convolutions)) else (False,)
    return [Style(layout, crop) for layout in layouts for crop in crops]


class Network:
    def __init__(
        self, program: Program, feed: Mapping[str, Data], device: torch.device, floats: torch.dtype, style: Style
    ) -> None:
        self._device, self._floats = device, floats
        self._format = torch.channels_last if style.channels_last else torch.contiguous_format
        self._program = program = program if style.channels_last else rewrite(program, flatten_channels_first)
        values = program.constants | {name: as_tensor(x) for name, x in feed.items()}
        readers = {x: step for step in program.steps.values() for x in step.inputs}
        self._given = {name: self._place(x, readers.get(name)) for name, x in values.items()}
        self.steps = self._specialise(style)
        last_reader = {x: name for name, step in self.steps.items() for x in step.inputs if x not in program.outputs}
        self._dying = {
            name: {x for x in step.inputs if last_reader.get(x) == name} for name, step in self.steps.items()
        }

    def __call__(self) -> list[Tensor]:
        values = dict(self._given)
        with torch.inference_mode():
            for name, step in self.steps.items():
                values[name] = FUNCTIONS[step.op](*(values[x] for x in step.inputs), **step.attributes)
                # Freed as early as in a module's forward, so that the allocator hands out memory that is in the cache.
                for x in self._dying[name]:
                    del values[x]
        return [values[name] for name in self._program.outputs]

    def _place(self, x: Tensor, reader: Step | None) -> Tensor:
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

    def _specialise(self, style: Style) -> dict[str, Step]:
        program, uses = self._program, self._program.uses()
        steps: dict[str, Step] = {}

        def is_spare(x: str, result: str) -> bool:
            # A cropped result has gaps. Writing its activation elsewhere closes them at no cost.
            owns_memory = x in steps and steps[x].op not in _VIEWS and not steps[x].attributes.get("crop")
            return owns_memory and uses[x] == 1 and program.shape(x) == program.shape(result)

        for name, step in program.steps.items():
            if step.op == "Conv" and _pads_unevenly(step):
                step = step.with_attributes(crop=style.crop)
            elif step.op == "Cast":
                step = step.with_attributes(floats=self._floats)
            elif step.op in _IN_PLACE:
                spare = next((order for order in (step.inputs, step.inputs[::-1]) if is_spare(order[0], name)), None)
                step = replace(step, inputs=spare).with_attributes(inplace=True) if spare else step
            steps[name] = step
        return steps


def _pads_unevenly(conv: Step) -> bool:
    pads = list(conv.attributes.get("pads", ()))
    return pads[:2] != pads[2:]
