"""A TFLite source, as an outside compiler that reads that format would get it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from converters.formats.tflite import editing
from converters.formats.tflite.loading import Model, text_of
from converters.formats.tflite.tensors import grid_of
from converters.ir import Origin


@dataclass(frozen=True)
class TfliteFile:
    model: Model  # After any cut, and with any fixed inputs.
    origins: Sequence[Origin]  # The node that each operator of the main subgraph is.

    @property
    def edge_scales(self) -> dict[str, tuple[float, int]]:
        """The scale and the zero point of each input and output that has one of each."""
        main = self.model.subgraphs[0]
        grids = {text_of(main.tensors[x].name): grid_of(main.tensors[x]) for x in (*main.inputs, *main.outputs)}
        return {name: (grid.scale, grid.zero) for name, grid in grids.items() if grid and grid.scales.size == 1}

    def save(self, path: Path) -> bool:
        """Returns False if the model is too large for a flatbuffer."""
        if (content := editing.serialized(editing.pruned(self.model))) is None:
            return False
        path.write_bytes(content)
        return True
