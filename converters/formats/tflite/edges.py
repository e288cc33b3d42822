"""Reads and labels the inputs and outputs of a compiled TFLite file, without moving any of its bytes."""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from converters.formats.tflite.loading import numbers_of, text_of

_TENSORS_FIELD = 4  # The place of `tensors` in the vtable of a subgraph.
_ALIGNMENT = 16


class Label(NamedTuple):
    """What an application reads of an input or an output."""

    shape: list[int]
    grid: tuple[float, int] | None  # The scale and the zero point.


def _edge_tensors(subgraph: Any) -> list[tuple[int, Any]]:
    indices = [*numbers_of(subgraph.InputsAsNumpy()), *numbers_of(subgraph.OutputsAsNumpy())]
    return [(index, schema.TensorT.InitFromObj(subgraph.Tensors(index))) for index in indices]


def interface_of(content: bytes) -> list[tuple[str, list[int], int]]:
    """Returns the name, the shape and the type of each input, and then of each output."""
    tensors = _edge_tensors(schema.Model.GetRootAs(content).Subgraphs(0))
    return [(text_of(tensor.name), numbers_of(tensor.shape), tensor.type) for _, tensor in tensors]


def labelled(content: bytes, labels: Mapping[str, Label]) -> bytes:
    """Labels inputs and outputs, by name.

    Their new tables go at the end. Packing the file again would lose the alignment that an NPU needs of its buffers.
    """
    subgraph, result = schema.Model.GetRootAs(content).Subgraphs(0), bytearray(content)
    first_entry = subgraph._tab.Vector(subgraph._tab.Offset(_TENSORS_FIELD))
    for index, tensor in _edge_tensors(subgraph):
        if label := labels.get(text_of(tensor.name)):
            tensor.shape = label.shape
            if label.grid:
                tensor.quantization = schema.QuantizationParametersT(scale=label.grid[:1], zeroPoint=label.grid[1:])
            builder = flatbuffers.Builder()
            builder.Finish(tensor.Pack(builder))
            result += bytes(-len(result) % _ALIGNMENT)
            entry, (root,) = first_entry + 4 * index, struct.unpack_from("<I", builder.Output())
            struct.pack_into("<I", result, entry, len(result) + root - entry)
            result += builder.Output()
    return bytes(result)
