"""Importing this package registers every importer."""

from converters.importers.tflite.ops import (  # noqa: F401
    activations,
    arithmetic,
    control,
    detection,
    indexing,
    integer_lstm,
    layers,
    lstm,
    pools,
    recurrent,
    reductions,
    resize,
    shapes,
    softmax,
)
