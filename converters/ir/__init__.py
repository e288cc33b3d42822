"""The core IR: an immutable SSA graph that every source is read into and every target is written from."""

from converters.ir import ops
from converters.ir.builder import AnyPrimitive, Trait, constant, opaque, parameter, scalar
from converters.ir.graph import Graph, Origin, Role, Value
from converters.ir.module import Module
from converters.ir.types import Array, DType, Shape, StaticShape, TensorType

__all__ = [
    "AnyPrimitive",
    "Array",
    "DType",
    "Graph",
    "Module",
    "Origin",
    "Role",
    "Shape",
    "StaticShape",
    "TensorType",
    "Trait",
    "Value",
    "constant",
    "opaque",
    "ops",
    "parameter",
    "scalar",
]
