"""Rewrites the ops of a module from before TOSA 1.0 into today's, and notes each change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError
from converters.formats.mlir.syntax import Block, Function, Operation, Type
from converters.ir import Array, DType, TensorType
from converters.ir.types import F64, I8, I16, I32, I64, TypeRuleError, highest, is_float, lowest, require
from converters.report import Upgrade

_RENAMED = {"tosa.div": "tosa.intdiv", "tosa.int_div": "tosa.intdiv", "tosa.reduce_prod": "tosa.reduce_product"}
_BROADCASTING = (
    "add arithmetic_right_shift bitwise_and bitwise_or bitwise_xor equal greater greater_equal intdiv logical_and "
    "logical_left_shift logical_or logical_right_shift logical_xor maximum minimum mul pow select sub"
)


@dataclass
class _Upgrader:
    """Upgrades one op at a time. The ops that it adds go before that op."""

    types: dict[str, Type]
    op: Operation = field(default_factory=lambda: Operation(""))
    added: list[Operation] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    changes: list[Upgrade] = field(default_factory=list)

    def note(self, change: str) -> None:
        self.changes.append(Upgrade(node=self.op.location, op=self.op.name, change=change))

    def type(self, operand: int | None = None) -> Type:
        """Returns the type of an operand, or by default of the result."""
        if operand is None:
            require(len(self.op.results) == 1, "it does not have one result")
            return next(iter(self.op.results.values()))
        require(operand < len(self.op.operands), f"operand {operand} is missing")
        require(self.op.operands[operand] in self.types, f"operand {operand} is not defined")
        return self.types[self.op.operands[operand]]

    def matrix_dims(self, operand: int | None = None) -> tuple[int | None, ...]:
        dims = self.type(operand).dims or ()
        require(len(dims) == 2, "its operands and its result must be matrices")
        return dims

    def take(self, name: str) -> Array:
        """Removes an attribute that holds numbers."""
        require(name in self.op.attributes, f"the attribute {name} is missing")
        given = self.op.attributes.pop(name)
        items = given.flat if isinstance(given, np.ndarray) else given if isinstance(given, list) else [given]
        are_numbers = all(isinstance(x, np.number | float) or (isinstance(x, int) and abs(x) < 2**63) for x in items)
        require(are_numbers, f"the attribute {name} does not hold numbers")
        return np.asarray(given)

    def take_quantization_info(self) -> dict[str, Any]:
        fields = self.op.attributes.pop("quantization_info", {})
        require(isinstance(fields, dict), "the attribute quantization_info has no fields")
        return dict(fields)

    def dtype(self, operand: int | None = None) -> DType:
        type = self.type(operand)
        if type.dtype is None:
            raise NodeError(f"the type {type.text} is not supported", code=Code.UNSUPPORTED_TYPE)
        return type.dtype

    def add(self, name: str, operands: Sequence[str], type: Type, **attributes: Any) -> str:
        self.types[result := f"new#{len(self.types)}"] = type
        self.added.append(Operation(name, list(operands), {result: type}, attributes, location=self.op.location))
        return result

    def tensor(self, data: ArrayLike, dtype: DType) -> str:
        array = np.asarray(data).reshape(-1).astype(dtype)
        return self.add("tosa.const", [], Type.of(TensorType(dtype, array.shape)), values=array)

    def shape(self, sizes: ArrayLike) -> str:
        array = np.asarray(sizes, I64).reshape(-1)
        return self.add("tosa.const_shape", [], Type(f"!tosa.shape<{array.size}>"), values=array)

    def reshaped(self, name: str, dims: Sequence[int | None]) -> str:
        sizes = self.shape([-1 if size is None else size for size in dims])
        return self.add("tosa.reshape", [name, sizes], Type("tensor", self.types[name].element, tuple(dims)))

    def move(self, name: str, dtype: DType | None = None) -> None:
        """Turns an attribute into the next operand: a tensor of `dtype`, or without one, a shape."""
        data = self.take(name)
        self.op.operands.append(self.shape(data) if dtype is None else self.tensor(data, dtype))
        self.note(f"{name} became an operand")

    def known(self, operand: int) -> Array:
        if self.op.operands[operand] not in self.constants:
            raise NodeError("TOSA 1.0 needs an operand of it to be a constant", code=Code.DYNAMIC_OPERAND)
        return self.constants[self.op.operands[operand]]

    def zero_points(self, count: int, **dtypes: DType) -> None:
        """Turns zero points into operands after the first `count`.

        They were optional attributes, in one struct or apart.
        """
        if len(self.op.operands) == count:
            given = self.take_quantization_info() | self.op.attributes
            for name, dtype in dtypes.items():
                self.op.attributes[name] = given.get(name, given.get(name.replace("1", ""), 0))
                self.move(name, dtype)


_RULES: dict[str, Callable[[_Upgrader], None]] = {}


def _upgrades(names: str) -> Callable[[Callable[[_Upgrader], None]], None]:
    return lambda rule: _RULES.update({f"tosa.{name}": rule for name in names.split()})


@_upgrades("const const_shape")
def _constant(up: _Upgrader) -> None:
    if "value" in up.op.attributes:
        up.op.attributes["values"] = up.op.attributes.pop("value")
        up.note("value became values")
    if isinstance(data := up.op.attributes.get("values"), np.ndarray):
        up.constants.update(dict.fromkeys(up.op.results, data))


@_upgrades("rescale")
def _rescale(up: _Upgrader) -> None:
    attributes = up.op.attributes
    if "multiplier" in attributes:
        up.move("multiplier", I32 if attributes.get("scale32") else I16)
        up.move("shift", I8)
    up.zero_points(3, input_zp=up.dtype(0), output_zp=up.dtype())
    if "double_round" in attributes:
        is_double = attributes.pop("double_round") and attributes.get("scale32")
        attributes["rounding_mode"] = "DOUBLE_ROUND" if is_double else "SINGLE_ROUND"
        up.note(f"double_round became rounding_mode = {attributes['rounding_mode']}")
    for name, dtype in (("input_unsigned", up.dtype(0)), ("output_unsigned", up.dtype())):
        if name not in attributes or (dtype.kind == "u" and not attributes[name]):
            attributes[name] = dtype.kind == "u"
            up.note(f"{name} = {str(attributes[name]).lower()} was added")


@_upgrades("negate")
def _negate(up: _Upgrader) -> None:
    up.zero_points(1, input1_zp=up.dtype(), output_zp=up.dtype())


def _accumulator(up: _Upgrader) -> None:
    if "acc_type" not in up.op.attributes:
        up.op.attributes["acc_type"] = "f32" if is_float(up.dtype()) else "i32"
        up.note(f"acc_type = {up.op.attributes['acc_type']} was added")


@_upgrades("avg_pool2d")
def _average_pool(up: _Upgrader) -> None:
    up.zero_points(1, input_zp=up.dtype(), output_zp=up.dtype())
    _accumulator(up)


@_upgrades("conv2d conv3d depthwise_conv2d transpose_conv2d")
def _convolution(up: _Upgrader) -> None:
    up.zero_points(3, input_zp=up.dtype(0), weight_zp=up.dtype(1))
    _accumulator(up)
    if up.op.attributes.pop("out_shape", None) is not None:
        up.note("out_shape was dropped, since the pads give it")


@_upgrades("fully_connected")
def _fully_connected(up: _Upgrader) -> None:
    op, result = up.op, up.type()
    up.note("it became a 1×1 conv2d between reshapes")
    for number in (0, 1):
        rows, depth = up.matrix_dims(number)
        op.operands[number] = up.reshaped(op.operands[number], [rows, 1, 1, depth])
    op.attributes |= {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1]}
    _RULES["tosa.conv2d"](up)
    rows, columns = up.matrix_dims()
    image = up.add("tosa.conv2d", op.operands, Type("tensor", result.element, (rows, 1, 1, columns)), **op.attributes)
    op.name, op.operands, op.attributes = "tosa.reshape", [image, up.shape([rows or -1, columns or -1])], {}


@_upgrades("matmul")
def _matmul(up: _Upgrader) -> None:
    up.zero_points(2, a_zp=up.dtype(0), b_zp=up.dtype(1))


@_upgrades(_BROADCASTING)
def _broadcasting(up: _Upgrader) -> None:
    op = up.op
    shapes = [up.type(number).dims for number in range(3 if op.name == "tosa.select" else 2)]
    rank = max(len(dims or ()) for dims in shapes)
    for number, dims in enumerate(shapes):
        if dims is not None and len(dims) < rank:
            op.operands[number] = up.reshaped(op.operands[number], [1] * (rank - len(dims)) + list(dims))
            up.note(f"operand {number} was reshaped to rank {rank}")
    if op.name == "tosa.mul" and len(op.operands) == 2:
        op.attributes.setdefault("shift", 0)
        up.move("shift", I8)


@_upgrades("reshape slice tile resize")
def _shapes(up: _Upgrader) -> None:
    for name in ("new_shape", "start", "size", "multiples", "scale", "offset", "border"):
        if name in up.op.attributes:
            up.move(name)


@_upgrades("pad")
def _pad(up: _Upgrader) -> None:
    op = up.op
    if up.type(1).element:
        op.operands[1] = up.shape(up.known(1))
        up.note("the padding became a shape")
    op.attributes["input_zp"] = up.take_quantization_info().get("input_zp", op.attributes.get("input_zp", 0))
    zero = up.take("input_zp")
    if len(op.operands) == 2:
        op.operands.append(up.tensor(zero, up.dtype()))
        up.note("pad_const became an operand")
    elif up.type(2).dims == ():
        op.operands[2] = up.tensor(up.known(2), up.dtype())
        up.note("pad_const was given the shape [1]")


@_upgrades("transpose")
def _transpose(up: _Upgrader) -> None:
    if len(up.op.operands) == 2:
        up.op.attributes["perms"] = up.known(1).tolist()
        del up.op.operands[1]
        up.note("perms became an attribute")


@_upgrades("clamp")
def _clamp(up: _Upgrader) -> None:
    attributes, dtype = up.op.attributes, up.dtype()
    if "min_val" not in attributes:
        kind, unused = ("fp", "int") if is_float(dtype) else ("int", "fp")
        for end in ("min", "max"):
            attributes.pop(f"{end}_{unused}", None)
            bound = up.take(f"{end}_{kind}")
            require(bound.size == 1, f"the attribute {end}_{kind} is not one number")
            with np.errstate(over="ignore", invalid="ignore"):
                attributes[f"{end}_val"] = (
                    np.clip(bound.astype(F64), lowest(dtype), highest(dtype)).astype(dtype).item()
                )
        up.note(f"min_{kind} and max_{kind} became min_val and max_val")


def upgrade(function: Function) -> list[Upgrade]:
    """Upgrades a function in place, and returns the changes. A module of 1.0 stays as it is."""
    up = _Upgrader({})

    def walk(block: Block) -> None:
        up.types.update(block.arguments)
        operations: list[Operation] = []
        for op in block.operations:
            for region in op.regions:
                walk(region)
            up.op, up.added = op, operations
            if op.name in _RENAMED:
                up.note(f"it became {_RENAMED[op.name]}")
                op.name = _RENAMED[op.name]
            try:
                if op.name in _RULES:
                    _RULES[op.name](up)
            except NodeError as refusal:
                refusals.append(refusal.at(op.location, op.name))
            except TypeRuleError as failure:
                reason = f"its operands and attributes fit no TOSA version: {failure}"
                refusals.append(
                    NodeError(reason, "Export the module again.", Code.INVALID_NODE).at(op.location, op.name)
                )
            up.types.update(op.results)
            operations.append(op)
        block.operations = operations

    refusals: list[Diagnostic] = []
    walk(function.body)
    if refusals:
        raise ConversionError(*refusals)
    return up.changes
