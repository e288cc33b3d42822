"""Primitives, and what happens when one is called: type check, folding, simplification and sharing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from converters.diagnostics import Code, ConversionError, NodeError
from converters.ir.graph import PRIMITIVES, Origin, Value
from converters.ir.symbols import (
    Size,
    example_of,
    is_symbolic,
)
from converters.ir.types import DTYPES, I64, Array, DType, Scalar, Shape, TensorType, compact, is_float, require
from converters.limits import current_limits, how_to_raise

P = ParamSpec("P")
Result = TypeVar("Result")
Rule = TypeVar("Rule", bound=Callable[..., Value | None])

_SHARED_CONSTANT_BYTES = 1024  # Larger constants are not hashed, so that weights are not read.
_LARGEST_TENSOR_BYTES = 1 << 40


class Trait(Flag):
    NONE = 0
    ELEMENTWISE = auto()  # Operands have the result's rank, and their axes of length 1 broadcast.
    MOVEMENT = auto()  # Only copies elements of its first operand.


@dataclass
class Builder:
    """Holds the state of one graph under construction."""

    origins: tuple[Origin, ...] = ()
    intercept: Callable[[Value], Value] | None = None  # Sees every new op, and may replace it.
    built: dict[Hashable, Value] = field(default_factory=dict)
    made: set[Value] | None = None  # The ops of the region being traced. Any other value is captured from outside.

    def own(self, op: Value) -> Value:
        if self.made is not None:
            self.made.add(op)
        return op


_builder: ContextVar[Builder | None] = ContextVar("builder", default=None)


def current_builder() -> Builder:
    return _builder.get() or Builder()


@contextmanager
def building(intercept: Callable[[Value], Value] | None = None) -> Iterator[Builder]:
    builder = Builder(intercept=intercept)
    token = _builder.set(builder)
    try:
        yield builder
    finally:
        _builder.reset(token)


@contextmanager
def credited_to(op: Value) -> Iterator[None]:
    """Attributes the ops that are built within the block to the source nodes of `op`."""
    builder = current_builder()
    origins, builder.origins = builder.origins, op.origins
    try:
        yield
    finally:
        builder.origins = origins


def _plain(attr: Any) -> Any:
    if isinstance(attr, list | range) or type(attr) is tuple:
        return tuple(map(_plain, attr))
    return attr.item() if isinstance(attr, np.generic) else attr


class Primitive(Generic[P]):
    """Defines one kind of op. Calling it builds an op, with operands by position and attributes by keyword."""

    def __init__(
        self,
        name: str,
        type_rule: Callable[P, TensorType],
        evaluate: Callable[..., ArrayLike] | None,
        traits: Trait = Trait.NONE,
    ) -> None:
        require(name not in PRIMITIVES, f"primitive {name} is defined twice")
        PRIMITIVES[name] = self
        self.name, self.traits = name, traits
        self.decompose: Callable[..., Value] | None = None
        self.worth_folding: Callable[..., bool] = lambda *_, **__: True
        self._type_rule: Callable[..., TensorType] = type_rule
        self._defaults = getattr(type_rule, "__kwdefaults__", None) or {}
        self.numpy = evaluate
        self._simplifiers: list[Callable[..., Value | None]] = []

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: P.args, **attrs: P.kwargs) -> Value:
        plain = {name: _plain(attr) for name, attr in sorted({**self._defaults, **attrs}.items())}
        return self._build(self.prepare(operands), plain)

    def result_type(self, *operands: P.args, **attrs: P.kwargs) -> TensorType:
        return self._type_rule(*operands, **attrs)

    def prepare(self, operands: tuple[Any, ...]) -> tuple[Value, ...]:
        return operands

    def simplifier(self, rule: Rule) -> Rule:
        """Adds a local rewrite that always holds and always helps. It returns None where it doesn't apply."""
        self._simplifiers.append(rule)
        return rule

    def decomposition(self, rule: Callable[..., Value]) -> Callable[..., Value]:
        """Sets the default way to express this op in others, for targets that can't take it whole."""
        self.decompose = rule
        return rule

    def evaluate(self, op: Value, arrays: list[Array]) -> Array:
        """Computes the op's result in NumPy. A composite with no evaluation of its own runs its decomposition."""
        if op.size == 0:
            return np.empty(op.static_shape, op.dtype)
        if Trait.ELEMENTWISE in self.traits:
            arrays = [compact(array) for array in arrays]
        with np.errstate(all="ignore"):
            if self.numpy is not None:
                result = np.asarray(self.numpy(*arrays, **op.attrs))
            else:
                result = self.run_decomposition(arrays, op.attrs)
            return np.broadcast_to(result.astype(op.dtype, copy=False), op.static_shape)

    def run_decomposition(self, arrays: list[Array], attrs: Mapping[str, Any]) -> Array:
        assert self.decompose, f"{self.name} can't be evaluated"
        with building(intercept=_evaluated):
            return self.decompose(*map(constant, arrays), **attrs).array

    def _build(self, operands: tuple[Value, ...], attrs: dict[str, Any]) -> Value:
        builder = current_builder()
        key = (self, operands, tuple(attrs.values()))
        if (known := builder.built.get(key)) is not None:
            return known
        op = builder.own(Value(self, operands, attrs, self._type_rule(*operands, **attrs), builder.origins))
        result = builder.built[key] = self._reduced(op, builder)
        return result

    def _reduced(self, op: Value, builder: Builder) -> Value:
        if op.size == 0:
            return _open_and_empty(op) if is_symbolic(op.shape) else _empty(op)
        check_tensor_size(op.type)
        operands = [_empty(x) if x.size == 0 and not is_symbolic(x.shape) else x for x in op.operands]
        if all(x.is_constant or x.prim is DIMENSIONS for x in operands) and self.worth_folding(*operands, **op.attrs):
            if all(x.is_constant for x in operands) and not is_symbolic(op.attrs.values()):
                check_constant_size(op.type)
                return constant(self.evaluate(op, [x.array for x in operands]))
            if (formula := DIMENSIONS.fold_users(op)) is not None:
                return formula
        for simplify in self._simplifiers:
            if (simpler := simplify(*op.operands, **op.attrs)) is not None and simpler.type == op.type:
                return simpler
        return builder.intercept(op) if builder.intercept else op


AnyPrimitive = Primitive[...]


class ByPrimitive(dict[AnyPrimitive, Callable[..., Result]]):
    """Maps each primitive to a function, such as an emitter."""

    def register(self, *prims: AnyPrimitive) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
        def add(function: Callable[..., Result]) -> Callable[..., Result]:
            self.update(dict.fromkeys(prims, function))
            return function

        return add


def _open_and_empty(op: Value) -> Value:
    """Builds an empty tensor of symbolic shape, as a broadcast, since a constant's shape is static."""
    if op.prim is PRIMITIVES["broadcast"] and op.operands[0].is_constant:
        return op
    shape = [1 if isinstance(size, Size) else size for size in op.shape]
    return PRIMITIVES["broadcast"](constant(np.zeros(shape, op.dtype)), shape=op.shape)


def _empty(value: Value) -> Value:
    return constant(np.empty(tuple(map(example_of, value.shape)), value.dtype))


def _too_large(reason: str, hint: str) -> ConversionError:
    origins = current_builder().origins or (Origin("?", "constant"),)
    return ConversionError(origins[0].blame(NodeError(reason, hint, Code.SIZE_LIMIT)))


def check_tensor_size(type: TensorType) -> None:
    """Refuses a tensor of over 1 TB. No device holds one, and the engines' size arithmetic would overflow."""
    if example_of(type.size) * type.dtype.itemsize > _LARGEST_TENSOR_BYTES:
        raise _too_large(f"it makes a tensor {type} of over 1 TB", "Check the operand or attribute that sets its size.")


def check_constant_size(type: TensorType) -> None:
    if type.nbytes > (megabytes := current_limits().max_constant_mb) << 20:
        reason = f"it makes a constant {type} of {type.nbytes >> 20:,} MB, over the limit of {megabytes:,} MB"
        raise _too_large(reason, how_to_raise("max_constant_mb"))


def _evaluated(op: Value) -> Value:
    return constant(op.prim.evaluate(op, [operand.array for operand in op.operands]))


def primitive(
    evaluate: Callable[..., ArrayLike] | None = None, traits: Trait = Trait.NONE
) -> Callable[[Callable[P, TensorType]], Primitive[P]]:
    """Defines a primitive by its type rule, whose signature becomes the primitive's."""
    return lambda rule: Primitive(rule.__name__.rstrip("_"), rule, evaluate, traits)


def _leaf_type(*, type: TensorType) -> TensorType:
    return type


CONSTANT = Primitive("constant", _leaf_type, None)
PARAMETER = Primitive("parameter", _leaf_type, None)
OPAQUE = Primitive("opaque", _leaf_type, None)


class _Dimensions(Primitive[...]):
    """A small tensor of integers, some of which are formulas of open dimensions."""

    fold_users: Callable[[Value], Value | None]


def _dimensions_type(*, sizes: Shape, shape: Shape, dtype: DType) -> TensorType:
    return TensorType(dtype, shape)


DIMENSIONS = _Dimensions("dimensions", _dimensions_type, None)
DIMENSIONS.worth_folding = lambda **_: False


def constant(data: Any, dtype: DType | None = None, shape: Shape | None = None) -> Value:
    """Wraps an array without copying it: it may be memory-mapped, transposed or broadcast.

    A size, or a flat list of sizes, may be open. The result is then a `dimensions` op, not a constant.
    """
    if isinstance(data, Size) or (isinstance(data, list | tuple) and is_symbolic(data)):
        sizes, own = ([data], ()) if isinstance(data, Size) else (data, (len(data),))
        is_wide = dtype is None or (dtype.kind in "iu" and dtype.itemsize >= 4)
        listed = DIMENSIONS(
            sizes=sizes, shape=own if shape is None else shape, dtype=dtype if is_wide and dtype else I64
        )
        return listed if dtype is None or is_wide else listed.astype(dtype)
    data = data if shape is None else np.asarray(data, dtype).reshape(shape)
    with np.errstate(over="ignore"):
        array = np.asarray(data, dtype)
    if array.dtype not in DTYPES:
        require(False, f"the core IR has no type {array.dtype}")
    builder = current_builder()
    value = Value(CONSTANT, (), {"data": array}, TensorType(array.dtype, array.shape), builder.origins)
    check_constant_size(value.type)
    return _shared(value, builder)


def _shared(value: Value, builder: Builder) -> Value:
    distinct = compact(value.array)
    if distinct.nbytes > _SHARED_CONSTANT_BYTES:
        return value
    return builder.built.setdefault((value.type, distinct.shape, distinct.tobytes()), value)


def adopted(op: Value) -> Value:
    """Reuses an op of an earlier graph in the one under construction, without checking or simplifying it again."""
    builder = current_builder()
    if op.prim is CONSTANT:
        return _shared(op, builder)
    key = (op.prim, op.operands, tuple(op.attrs.values()))
    if (known := builder.built.get(key)) is None:
        builder.own(op)
        known = builder.built[key] = builder.intercept(op) if builder.intercept else op
    return known


def scalar(number: Scalar | Size, dtype: DType) -> Value:
    if not (is_float(dtype) or isinstance(number, Size) or number == int(number)):
        require(False, f"{number} is not a value of {dtype}")
    return constant(number, dtype)


def parameter(type: TensorType) -> Value:
    return Value(PARAMETER, (), {}, type, ())


def opaque(type: TensorType, *operands: Value) -> Value:
    """Stands in for an op that was refused, so that the rest of the graph can still be checked."""
    builder = current_builder()
    return builder.own(Value(OPAQUE, operands, {}, type, builder.origins))


def uniform_value(value: Value) -> Scalar | None:
    """Returns the value of a small or broadcast constant whose elements are all equal. Does not scan weights."""
    if not value.is_constant or not 0 < (data := compact(value.array)).size <= 4096:
        return None
    first: Scalar = data.item(0)
    return first if data.item(-1) == first and (data.size == 1 or (data == first).all()) else None
