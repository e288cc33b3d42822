"""Every operator that the support table has a row for."""

import onnx
from ai_edge_litert.schema_py_generated import BuiltinOperator
from jaxlib.mlir.dialects import stablehlo
from tosa_tools import tosa_serializer

import converters.importers.onnx.ops
import converters.importers.stablehlo.ops
import converters.importers.tflite.ops
import converters.importers.tosa.ops  # noqa: F401  (these register the importers)
from converters.formats.tflite.variables import RESOURCE_OPERATORS
from converters.importers.onnx.registry import onnx_op
from converters.importers.onnx.schemas import has_function_body
from converters.importers.stablehlo.ops.table import stablehlo_op
from converters.importers.tflite.node import any_op, quantized_op, real_op
from converters.importers.tosa.ops.table import tosa_op

_NOT_OPERATORS = {"stablehlo.return", "tflite.PLACEHOLDER_FOR_GREATER_OP_CODES", "tosa.unknown"}


def known_operators():
    """Returns each operator's source, and whether it has an importer. Each standard is listed whole."""
    schemas = sorted((schema for schema in onnx.defs.get_all_schemas() if not schema.domain), key=lambda x: x.name)
    rows = {
        x.name: {"source": "onnx", "imported": x.name in onnx_op.importers or has_function_body(x)} for x in schemas
    }
    builtins = {*any_op.importers, *quantized_op.importers, *real_op.importers, *RESOURCE_OPERATORS}
    imported_and_standard = {
        "onnxruntime": (onnx_op.importers.keys() - rows.keys(), set()),
        "stablehlo": (
            stablehlo_op.importers.keys(),
            {kind.OPERATION_NAME for kind in vars(stablehlo).values() if hasattr(kind, "OPERATION_NAME")},
        ),
        "tosa": (tosa_op.importers.keys(), {f"tosa.{name.lower()}" for name in tosa_serializer.Op.__members__}),
        "tflite": (
            {f"tflite.{name}" for name in builtins},
            {f"tflite.{name}" for name in vars(BuiltinOperator) if name.isupper()},
        ),
    }
    for source, (imported, standard) in imported_and_standard.items():
        names = sorted((imported | standard) - _NOT_OPERATORS)
        rows |= {name: {"source": source, "imported": name in imported} for name in names}
    return rows
