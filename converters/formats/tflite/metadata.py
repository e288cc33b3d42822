"""Reads the metadata that MediaPipe and the TFLite Task Library attach to a model."""

import zipfile
from contextlib import suppress
from pathlib import Path

from converters.formats.flatbuffer_tables import Record, root_of
from converters.formats.tflite.loading import UNREADABLE, Model, damaged, text_of

# The numbers of fields in metadata_schema.fbs.
_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _FILES = 3, 2, 3, 4, 6
_OPTIONS_TYPE, _OPTIONS, _MEAN, _STD, _FILE_NAME, _FILE_TYPE = 0, 1, 0, 1, 0, 2
_NORMALIZATION, _AXIS_LABELS = 1, 2
_MOST_LABEL_BYTES = 1 << 24


def _tensors(model: Model, side: int) -> list[Record]:
    for entry in (x for x in model.metadata or () if text_of(x.name) == "TFLITE_METADATA"):
        return root_of(bytes(model.buffers[entry.buffer].data)).records(_SUBGRAPHS)[0].records(side)
    return []


def normalizations(model: Model, inputs: list[str]) -> dict[str, tuple[list[float], list[float]]]:
    """Returns the mean and the standard deviation of each input that has them, for values from 0 to 255."""
    try:
        return {
            name: (options.vector(_MEAN, "f")[:4].tolist(), options.vector(_STD, "f")[:4].tolist())
            for name, tensor in zip(inputs, _tensors(model, _INPUTS), strict=False)
            for unit in tensor.records(_PROCESS_UNITS)
            if unit.number(_OPTIONS_TYPE, "B") == _NORMALIZATION and (options := unit.record(_OPTIONS))
        }
    except UNREADABLE:
        raise damaged("its metadata can't be read") from None


def class_names(model: Model, path: Path) -> list[str]:
    """Returns the labels of the first output that has any. They are a file in a zip at the end of the model."""
    with suppress(*UNREADABLE, KeyError, OSError, zipfile.BadZipFile):
        files = (file for tensor in _tensors(model, _OUTPUTS) for file in tensor.records(_FILES))
        for file in (x for x in files if x.number(_FILE_TYPE, "b") == _AXIS_LABELS):
            with zipfile.ZipFile(path) as archive, archive.open(file.text(_FILE_NAME)) as labels:
                return labels.read(_MOST_LABEL_BYTES).decode(errors="replace").splitlines()
    return []
