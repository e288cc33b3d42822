"""Describes an uploaded ONNX model and its edits, for tools that need the protobuf itself."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx

Edit = Callable[[onnx.ModelProto], None]  # Changes a model in place. It is sent to helper processes.


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    edits: tuple[Edit, ...] = ()  # They are applied in order.

    def edited(self, edit: Edit) -> "OnnxFile":
        return OnnxFile(self.path, (*self.edits, edit))

    def load(self, weights: bool) -> onnx.ModelProto:
        model = onnx.load(self.path, format="protobuf", load_external_data=False)
        for edit in self.edits:
            edit(model)
        if weights:
            onnx.load_external_data_for_model(model, str(self.path.parent))
        return model
