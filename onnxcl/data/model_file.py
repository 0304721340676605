"""What the file that a model came from says about its images and classes. A trained model inherits that."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import onnx

from onnxcl.converters.keras.archive import read_metadata
from onnxcl.data.images import image_sizes
from onnxcl.data.preprocessing_hints import OWN_SCALING, Choice, PreprocessingHints
from onnxcl.data.processor_config import find_config
from onnxcl.engine.feeds import Port
from onnxcl.errors import InputError
from onnxcl.importer.model import Model
from onnxcl.metadata import PREPROCESS


@dataclass(frozen=True)
class ModelFile:
    path: Path | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)  # of a Keras file, which the loaded model has lost

    @classmethod
    def of(cls, model: Any) -> Self:
        if not isinstance(model, str | os.PathLike):
            return cls()
        return cls(Path(model).absolute(), read_metadata(Path(model)))

    def keras_hints(self, model: Any) -> PreprocessingHints:
        def from_layers(port: Port) -> Choice | None:
            from onnxcl.converters.keras.pixels import wanted_pixels

            if (pixels := wanted_pixels(model)) is None:
                return None
            return Choice.of(pixels.mode, f"as {pixels.base} expects" if pixels.base else OWN_SCALING)

        return PreprocessingHints(self.metadata, from_layers, self.path)

    def inherited(self, export: onnx.ModelProto) -> dict[str, str]:
        """The export's metadata with what this file says, since the export will not lie beside the same files."""
        metadata = {entry.key: entry.value for entry in export.metadata_props} | dict(self.metadata)
        if PREPROCESS not in metadata and self.path and find_config(self.path):
            model = Model(export)
            for port in map(Port, model.inputs):
                with suppress(InputError):  # for an input that takes no image, or a file that cannot be followed
                    image_sizes(port)
                    choice = PreprocessingHints.of(model, self.path).choose(port)
                    return metadata | {PREPROCESS: choice.preprocessing.text}
        return metadata
