"""Calls the elementwise kernels, over the longest runs that broadcasting leaves."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from converters.ir import Shape, Value, constant
from converters.ir.types import U8
from converters.loops.index import ZERO, flatten
from converters.loops.nest import Nest
from converters.loops.nodes import Buffer, Call
from converters.loops.routines import Routine, call_for
from converters.passes.quantization.fixed_point import NoIntegerForm
from converters.passes.quantization.integer_forms import sum_factors, table_of
from converters.targets.hexagon.scaling import grid_fields, scaling_for

_SUM, _PRODUCT = 0, 1
_FEWEST_FRACTION_BITS = 10  # Rounding the two factors then moves a sum by at most a quarter of a step.


def flip_of(buffer: Buffer) -> int:
    return 0x80 if buffer.type.dtype == U8 else 0


def _merged(shapes: Sequence[Shape]) -> list[Shape]:
    """Joins neighbouring axes that every operand either has or broadcasts. The last shape is the result's."""
    axes = [sizes for sizes in zip(*shapes, strict=True) if sizes[-1] > 1] or [(1,) * len(shapes)]
    runs = itertools.groupby(axes, key=lambda sizes: [size > 1 for size in sizes])
    return list(zip(*([math.prod(column) for column in zip(*run, strict=True)] for _, run in runs), strict=True))


def _binary(op: Value, fields: dict[str, int]) -> Value:
    shapes = _merged([(1,) * (op.rank - x.rank) + x.shape for x in (*op.operands, op)])

    def emit(nest: Nest, buffers: Sequence[Buffer]) -> None:
        sizes = {"count": shapes[-1][-1], "flip": flip_of(buffers[-1]), **fields, **grid_fields(op.attrs["output"])}
        for name, buffer, shape in zip("ab", buffers, shapes, strict=False):
            sizes |= {f"{name}.repeats": int(shape[-1] == 1), f"{name}.flip": flip_of(buffer)}
        with nest.loops(shapes[-1][:-1], "i") as position:
            a, b, out = (
                nest.element(x, flatten([*position, ZERO], shape)) for x, shape in zip(buffers, shapes, strict=True)
            )
            a_end, b_end = (nest.element(x, ZERO + x.type.size) for x in buffers[:2])
            nest.add(Call("binary", (a, a_end, b, b_end, out), sizes))

    return call_for(Routine(f"hvx_{op.attrs['kind']}", op, (0, 1), emit, any_sign=True))


def sum_of_two(op: Value) -> Value:
    factors = sum_factors(op)
    shift = min(15 - math.frexp(max(factors) * (1 + 2**-14))[1], 15)
    if shift < _FEWEST_FRACTION_BITS:
        raise NoIntegerForm("its inputs are far coarser than its output")
    a, b = (round(factor * 2**shift) for factor in factors)
    b = -b if op.attrs["kind"] == "subtract" else b
    a_zero, b_zero, zero = (int(grid.zero) for grid in (*op.attrs["inputs"], op.attrs["output"]))
    offset = (zero << shift) + (1 << (shift - 1)) - a * a_zero - b * b_zero
    return _binary(op, {"kind": _SUM, "a.factor": a, "b.factor": b, "offset": offset, "shift": shift})


def product(op: Value) -> Value:
    a, b = op.attrs["inputs"]
    scaling = scaling_for(float(a.scale) * float(b.scale) / float(op.attrs["output"].scale), a.reach * b.reach)
    fields = {"offset": int(scaling.rounding), "shift": int(scaling.shift), "multiplier": int(scaling.multiplier)}
    return _binary(op, {"kind": _PRODUCT, "a.zero": int(a.zero), "b.zero": int(b.zero), **fields})


def _emit_lookup(nest: Nest, buffers: Sequence[Buffer]) -> None:
    x, table, out = buffers
    addresses = (
        nest.element(x, ZERO),
        nest.element(x, ZERO + x.type.size),
        nest.element(table, ZERO),
        nest.element(out, ZERO),
    )
    nest.add(Call("lookup", addresses, {"count": out.type.size, "flip": flip_of(out), "a.flip": flip_of(x)}))


def lookup(op: Value) -> Value:
    """Any chain of elementwise ops: tanh, rsqrt, a change of scale."""
    steps = [inner.prim.name for inner in op.attrs["body"].ops if inner.operands]
    name = "requantize" if not steps else steps[0] if len(steps) == 1 else "lookup"
    return call_for(
        Routine(f"hvx_{name}", op, (0, 1), _emit_lookup, any_sign=True), constant(np.roll(table_of(op).array, 128))
    )
