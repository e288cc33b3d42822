"""Plans the elementwise kernels, over the longest runs that broadcasting leaves."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from converters.ir import StaticShape, Value, constant
from converters.ir.types import U8
from converters.loops.buffers import Buffer
from converters.passes import Declined
from converters.passes.quantization.integer_forms import sum_factors, table_of
from converters.targets.hexagon.kernels.record import Buffers, Plan
from converters.targets.hexagon.kernels.scaling import grid_fields, scaling_for

_SUM, _PRODUCT = 0, 1
_FEWEST_FRACTION_BITS = 10  # Rounding the two factors then moves a sum by at most a quarter of a step.


def flip_of(buffer: Buffer) -> int:
    return 0x80 if buffer.type.dtype == U8 else 0


def _merged(shapes: Sequence[StaticShape]) -> list[StaticShape]:
    """Joins neighbouring axes that every operand either has or broadcasts. The last shape is the result's."""
    axes = [sizes for sizes in zip(*shapes, strict=True) if sizes[-1] > 1] or [(1,) * len(shapes)]
    runs = itertools.groupby(axes, key=lambda sizes: [size > 1 for size in sizes])
    return list(zip(*([math.prod(column) for column in zip(*run, strict=True)] for _, run in runs), strict=True))


def _binary(op: Value, arithmetic: dict[str, int]) -> Plan:
    a, b = op.operands
    merged = _merged([(1,) * (op.rank - x.rank) + x.static_shape for x in (a, b, op)])
    shapes = dict(zip(("a", "b", "out"), merged, strict=True))

    def fields(buffers: Buffers) -> dict[str, int]:
        found = {"count": shapes["out"][-1], "flip": flip_of(buffers["out"]), **arithmetic}
        found |= grid_fields(op.attrs["output"])
        for name in ("a", "b"):
            found |= {f"{name}.repeats": int(shapes[name][-1] == 1), f"{name}.flip": flip_of(buffers[name])}
        return found

    return Plan(f"hvx_{op.attrs['kind']}", op, {"a": a, "b": b}, fields, repeats=shapes["out"][:-1], parts=shapes)


def sum_of_two(op: Value) -> Plan:
    factors = sum_factors(op)
    shift = min(15 - math.frexp(max(factors) * (1 + 2**-14))[1], 15)
    if shift < _FEWEST_FRACTION_BITS:
        raise Declined("its inputs are far coarser than its output")
    a, b = (round(factor * 2**shift) for factor in factors)
    b = -b if op.attrs["kind"] == "subtract" else b
    a_zero, b_zero, zero = (int(grid.zero) for grid in (*op.attrs["inputs"], op.attrs["output"]))
    offset = (zero << shift) + (1 << (shift - 1)) - a * a_zero - b * b_zero
    return _binary(op, {"kind": _SUM, "a.factor": a, "b.factor": b, "offset": offset, "shift": shift})


def product(op: Value) -> Plan:
    a, b = op.attrs["inputs"]
    scaling = scaling_for(float(a.scale) * float(b.scale) / float(op.attrs["output"].scale), a.reach * b.reach)
    fields = {"offset": int(scaling.rounding), "shift": int(scaling.shift), "multiplier": int(scaling.multiplier)}
    return _binary(op, {"kind": _PRODUCT, "a.zero": int(a.zero), "b.zero": int(b.zero), **fields})


def lookup(op: Value) -> Plan:
    """Any chain of elementwise ops: tanh, rsqrt, a change of scale."""

    def fields(buffers: Buffers) -> dict[str, int]:
        return {"count": op.static_size, "flip": flip_of(buffers["out"]), "a.flip": flip_of(buffers["in"])}

    steps = [inner.prim.name for inner in op.attrs["body"].ops if inner.operands]
    name = "requantize" if not steps else steps[0] if len(steps) == 1 else "lookup"
    table = constant(np.roll(table_of(op).array, 128))
    return Plan(f"hvx_{name}", op, {"in": op.operands[0], "table": table}, fields)
