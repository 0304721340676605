"""The table of the wide suite's networks: each as a seeded module, as its export, and its inputs."""

import hashlib
import importlib
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import Data
from onnxcl.storage import cache, origins

_EXPORTERS = ("torch", "onnxscript")
_TIME_STEPS = 1000


class Network(NamedTuple):
    module: str  # the "file.Class" in this package
    sizes: Mapping[str, Any]  # its arguments
    inputs: Mapping[str, tuple[int, ...]]  # the shapes of a sample. One without axes is a diffusion's time step
    gpu_batch: int

    def feed(self, batch: int) -> dict[str, Data]:
        rng = np.random.default_rng(0)
        return {
            name: rng.standard_normal((batch, *shape), np.float32) if shape else rng.integers(_TIME_STEPS, size=batch)
            for name, shape in self.inputs.items()
        }

    def build(self) -> Any:
        """A torch.nn.Module on the CPU, with the same weights every time."""
        from onnxcl.models.wide.seeding import seeded

        file, name = self.module.split(".")
        kind = getattr(importlib.import_module(f"onnxcl.models.wide.{file}"), name)
        return seeded(lambda: kind(**self.sizes), self.feed(1))

    def load(self) -> onnx.ModelProto:
        """What PyTorch's exporter makes of it, with the batch size open. The cache keeps that."""
        try:
            key = " ".join(map(importlib.metadata.version, _EXPORTERS))
        except importlib.metadata.PackageNotFoundError as error:
            raise ModelError(f"Exporting this network needs {error.name}. Run `pip install {error.name}`.") from None
        source = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
        origins.claim_for_a_week(owner := hashlib.sha256(repr(self).encode() + source).hexdigest())
        if (content := cache.load("exports", key, owner)) is None:
            cache.store("exports", key, content := self._export().SerializeToString(), owner)
        return onnx.load_from_string(content)

    def _export(self) -> Any:
        import torch

        samples = tuple(map(torch.from_numpy, self.feed(2).values()))  # a batch of 1 would be taken for a constant
        shapes = [{0: torch.export.Dim.DYNAMIC}] * len(samples)
        names = list(self.inputs)
        program = torch.onnx.export(self.build(), samples, input_names=names, dynamic_shapes=shapes, verbose=False)
        return program.model_proto


WIDE = {
    "yolo": Network("detection.Yolo", {"width": 16, "classes": 80}, {"image": (3, 640, 640)}, 16),
    "deeplab": Network("segmentation.DeepLab", {"width": 64, "depths": (3, 4, 6, 3)}, {"image": (3, 384, 384)}, 8),
    "edsr": Network("super_resolution.Edsr", {"width": 64, "depth": 16}, {"image": (3, 96, 96)}, 8),
    "vit-small": Network(
        "transformers.VisionTransformer", {"width": 384, "depth": 12, "side": 224}, {"image": (3, 224, 224)}, 32
    ),
    "whisper-encoder": Network(
        "transformers.SpeechEncoder", {"width": 384, "depth": 4, "frames": 3000}, {"spectrogram": (80, 3000)}, 8
    ),
    "diffusion-unet": Network(
        "diffusion.UNet",
        {"widths": (128, 256, 512), "context": 768},
        {"latent": (4, 32, 32), "step": (), "text": (77, 768)},
        8,
    ),
}
