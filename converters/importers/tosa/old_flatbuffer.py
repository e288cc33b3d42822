"""Reads a flatbuffer of TOSA 0.80, whose schema today's tools have dropped, into the ops that MLIR had then."""

import struct
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.formats.flatbuffer_tables import Record, root_of
from converters.formats.mlir.attributes import from_bytes
from converters.formats.mlir.syntax import Block, Function, Operation, Type
from converters.ir import TensorType
from converters.ir.types import I32, is_float

# The members of the schema's enums and the fields of its tables, in their order.
_ELEMENTS = ["?", "i1", "ui8", "i4", "i8", "i16", "i32", "i48", "f32", "ui16", "f16", "bf16", "shape"]
_OPS = (  # noqa: SIM905
    "unknown argmax avg_pool2d conv2d conv3d depthwise_conv2d fully_connected matmul max_pool2d transpose_conv2d clamp "
    "reserved sigmoid tanh add arithmetic_right_shift bitwise_and bitwise_or bitwise_xor intdiv logical_and "
    "logical_left_shift logical_right_shift logical_or logical_xor maximum minimum mul pow sub table abs bitwise_not "
    "ceil clz exp floor log logical_not negate reciprocal rsqrt select equal greater greater_equal reduce_any "
    "reduce_all reduce_max reduce_min reduce_product reduce_sum concat pad reshape reverse slice tile transpose gather "
    "scatter resize cast rescale const identity custom cond_if while_loop fft2d rfft2d erf dim"
).split()
# Each field has a struct format after its colon. Brackets mean a vector.
_ATTRIBUTES = [
    "",
    "pad:[i] kernel:[i] stride:[i] input_zp:i output_zp:i",
    "pad:[i] stride:[i] dilation:[i] input_zp:i weight_zp:i",
    "out_pad:[i] stride:[i] out_shape:[i] input_zp:i weight_zp:i",
    "padding:[i] pad_const_int:i pad_const_fp:[B]",
    "axis:i",
    "new_shape:[i]",
    "start:[i] size:[i]",
    "multiples:[i]",
    "scale:[h] offset:[h] border:[h] mode:I",
    "min_int:i max_int:i min_fp:[B] max_fp:[B]",
    "input_zp:i output_zp:i multiplier:[i] shift:[i] scale32:? double_round:? per_channel:? "
    "input_unsigned:? output_unsigned:?",
    "shift:i",
    "round:?",
    "first:[B] second:[B]",
    "first:[B] second:[B]",
    "perms:[i]",
    "table:[h]",
    "a_zp:i b_zp:i",
    "input_zp:i weight_zp:i",
    "input1_zp:i output_zp:i",
    *[""] * 3,
]
_DAMAGE = (struct.error, IndexError, KeyError, ValueError, TypeError, OverflowError, RecursionError)


def _version(data: bytes) -> tuple[int, int]:
    version = root_of(data).record(0)
    return version.number(0, "i", -1), version.number(1, "i", -1)


def is_old(data: bytes) -> bool:
    try:
        return _version(data)[0] == 0
    except _DAMAGE:
        return False


def read(data: bytes) -> dict[str, Function]:
    if (minor := _version(data)[1]) != 80:
        message = f"The flatbuffer is TOSA 0.{minor}. Before 1.0, only version 0.80 can be read."
        raise ConversionError(error(Code.UNSUPPORTED_FORMAT, message, "Send the module as MLIR, or export it again."))
    try:
        records = [block for region in root_of(data).records(1) for block in region.records(1)]
        blocks = {record.text(0): record for record in records}
        main = blocks.pop("main", records[0])
        inputs, outputs = ([{"tosa.tensor_name": name} for name in main.texts(field)] for field in (3, 4))
        return {"main": Function("main", _block(main, blocks), True, inputs, outputs)}
    except _DAMAGE as failure:
        message = f"The TOSA 0.80 flatbuffer is damaged: {failure!r}."
        raise ConversionError(error(Code.INVALID_MODEL, message, "Export it again.")) from None


def _type(tensor: Record) -> Type:
    dims, element = tuple(tensor.vector(1, "i").tolist()), _ELEMENTS[tensor.number(2, "I")]
    if min(dims, default=0) < 0 or len(dims) > 32:
        raise ValueError(f"a tensor has the shape {list(dims)}")
    return Type(f"tensor<{''.join(f'{size}x' for size in dims)}{element}>", element, dims)


def _attributes(operator: Record) -> dict[str, Any]:
    fields = [field.split(":") for field in _ATTRIBUTES[operator.number(1, "B")].split()]
    return {
        name: operator.record(2).vector(n, form[1]).tolist() if "[" in form else operator.record(2).number(n, form)
        for n, (name, form) in enumerate(fields)
    }


def _block(record: Record, others: dict[str, Record]) -> Block:
    """Reads a block. Each of the `others` is used once at most, so blocks can't contain themselves."""
    tensors = {tensor.text(0): tensor for tensor in record.records(2)}
    operations = []
    for operator in record.records(1):
        results = {name: _type(tensors[name]) for name in operator.texts(4)}
        (name, type), *_ = results.items()
        op = Operation(
            f"tosa.{_OPS[operator.number(0, 'I')]}", operator.texts(3), results, _attributes(operator), [], name
        )
        if op.name == "tosa.const":
            op.attributes["value"] = from_bytes(tensors[name].vector(3).data[: _stored_bytes(type)], type)
        if "first" in op.attributes:
            op.regions = [
                _block(others.pop(bytes(op.attributes.pop(key)).decode()), others) for key in ("first", "second")
            ]
        operations += [*_as_in_mlir(op, type), op]
    arguments = {name: _type(tensors[name]) for name in record.texts(3)}
    return Block(arguments, [*_in_order(operations), Operation("tosa.yield", record.texts(4))])


def _stored_bytes(type: Type) -> int:
    stored = TensorType(type.dtype or I32, type.shape or ())
    return 6 * stored.static_size if type.element == "i48" else stored.nbytes


def _as_in_mlir(op: Operation, type: Type) -> list[Operation]:
    """Changes the attributes that MLIR spelled otherwise. Returns the constants that were operands in MLIR."""
    attributes, dtype, constants = op.attributes, type.dtype or I32, []
    for name in attributes.keys() & {"pad_const_fp", "min_fp", "max_fp"}:
        attributes[name] = struct.unpack("<f", bytes(attributes[name]).ljust(4, b"\0")[:4])[0]
    for name in attributes.keys() & {"scale32", "per_channel", "input_unsigned", "output_unsigned", "round"}:
        attributes[name] = bool(attributes[name])
    if op.name == "tosa.max_pool2d":
        del attributes["input_zp"], attributes["output_zp"]
    if op.name == "tosa.resize":
        attributes["mode"] = {1: "NEAREST_NEIGHBOR", 2: "BILINEAR"}[attributes["mode"]]
    if op.name == "tosa.table":
        entries = attributes.pop("table")
        constants.append(np.array(entries, np.int8 if len(entries) == 256 else np.int16))
    if op.name == "tosa.pad":
        whole, real, padding = (
            attributes.pop("pad_const_int"),
            attributes.pop("pad_const_fp"),
            attributes.pop("padding"),
        )
        if len(op.operands) == 1:
            constants.append(np.array(padding, I32))
        constants.append(np.array([real if is_float(dtype) else whole]).astype(dtype))
    names = [f"{op.location}#{number}" for number in range(len(constants))]
    op.operands += names
    return [
        Operation("tosa.const", [], {name: Type.of(TensorType(x.dtype, x.shape))}, {"values": x}, [], op.location)
        for name, x in zip(names, constants, strict=True)
    ]


def _in_order(operations: list[Operation]) -> list[Operation]:
    """Sorts ops topologically, since a flatbuffer may list an op before those that it reads."""
    makers = {name: op for op in operations for name in op.results}
    return list(
        TopologicalSorter({op: [makers[x] for x in op.operands if x in makers] for op in operations}).static_order()
    )
