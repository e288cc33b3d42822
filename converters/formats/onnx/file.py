"""An uploaded ONNX model, for tools that want the protobuf itself."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from converters.formats.onnx.cutting import TypedCut, cut_model


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    cuts: tuple[TypedCut, ...] = ()  # One after the other.

    def load(self, weights: bool) -> onnx.ModelProto:
        model = onnx.load(self.path, format="protobuf", load_external_data=False)
        for cut in self.cuts:
            cut_model(model, cut)
        if weights:
            onnx.load_external_data_for_model(model, str(self.path.parent))
        return model
