"""Every operator that the support table has a row for."""

import onnx

import converters.importers.onnx.ops
import converters.importers.stablehlo.ops
import converters.importers.tflite.ops
import converters.importers.tosa.ops  # noqa: F401  (these register the importers)
from converters.importers.onnx.registry import onnx_op
from converters.importers.onnx.schemas import has_function_body
from converters.importers.stablehlo.ops.table import stablehlo_op
from converters.importers.tflite.node import any_op, quantized_op, real_op
from converters.importers.tosa.ops.table import tosa_op


def known_operators():
    """Returns each operator's source, and whether it is imported. Only ONNX's standard is listed whole."""
    schemas = sorted((schema for schema in onnx.defs.get_all_schemas() if not schema.domain), key=lambda x: x.name)
    rows = {
        x.name: {"source": "onnx", "imported": x.name in onnx_op.importers or has_function_body(x)} for x in schemas
    }
    for source, registry in (("onnxruntime", onnx_op), ("stablehlo", stablehlo_op), ("tosa", tosa_op)):
        rows |= {name: {"source": source, "imported": True} for name in sorted(registry.importers) if name not in rows}
    builtins = sorted({*any_op.importers, *quantized_op.importers, *real_op.importers})
    return rows | {f"tflite.{name}": {"source": "tflite", "imported": True} for name in builtins}
