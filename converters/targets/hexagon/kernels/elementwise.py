"""Plans the elementwise kernels, over the longest runs that broadcasting leaves."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from converters.ir import StaticShape, Value, constant, ops
from converters.ir.types import U8
from converters.loops.buffers import Buffer
from converters.passes import decline_unless
from converters.passes.quantized_lowering.integer_forms import table_of
from converters.passes.quantized_lowering.raise_layers import rescaling_for
from converters.targets.hexagon.kernels.record import VECTOR, Buffers, Plan
from converters.targets.hexagon.kernels.scaling import downs_of, grid_fields
from converters.targets.hexagon.vectors.forms import sum_of_bytes

_SUM, _PRODUCT = 0, 1
_MANY_RUNS = 16


def flip_of(buffer: Buffer) -> int:
    return 0x80 if buffer.type.dtype == U8 else 0


def _merged(shapes: Sequence[StaticShape]) -> list[StaticShape]:
    """Merges adjacent axes that broadcast alike in every operand. The last shape is the result's."""
    axes = [sizes for sizes in zip(*shapes, strict=True) if sizes[-1] > 1] or [(1,) * len(shapes)]
    runs = itertools.groupby(axes, key=lambda sizes: [size > 1 for size in sizes])
    return list(zip(*([math.prod(column) for column in zip(*run, strict=True)] for _, run in runs), strict=True))


def _broadcast_strides(shape: StaticShape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape)]


def _binary(op: Value, arithmetic: dict[str, int]) -> Plan:
    a, b = op.operands
    merged = _merged([(1,) * (op.rank - x.rank) + x.static_shape for x in (a, b, op)])
    shapes = dict(zip(("a", "b", "out"), merged, strict=True))
    runs, length = math.prod(shapes["out"][:-1]), shapes["out"][-1]
    decline_unless(
        length > VECTOR // 2 or runs < _MANY_RUNS, "its rows are so short that generic loops fill more lanes"
    )
    strides = {name: _broadcast_strides(shape)[:-1] for name, shape in shapes.items()}

    def fields(buffers: Buffers) -> dict[str, int]:
        found = {"count": shapes["out"][-1], "flip": flip_of(buffers["out"]), **arithmetic}
        for name in ("a", "b"):
            found |= {f"{name}.repeats": int(shapes[name][-1] == 1), f"{name}.flip": flip_of(buffers[name])}
        return found

    return Plan(f"hvx_{op.attrs['kind']}", op, {"a": a, "b": b}, fields, repeats=shapes["out"][:-1], strides=strides)


def sum_of_two(op: Value) -> Plan:
    form = sum_of_bytes(op)
    a, b = (int(factor) >> 15 for factor in form.factors)
    limits = {"grid.low": form.output.low, "grid.high": form.output.high, "shift": form.shift}
    return _binary(op, {"kind": _SUM, "a.factor": a, "b.factor": b, "offset": int(form.offset), **limits})


def product(op: Value) -> Plan:
    (a, b), output = op.attrs["inputs"], op.attrs["output"]
    rescaling = rescaling_for(float(a.scale) * float(b.scale) / float(output.scale), output)
    fields = grid_fields(rescaling) | {"grid.zero": rescaling.zero}
    fields |= {"multiplier": int(rescaling.multiplier), "down": int(downs_of(rescaling))}
    return _binary(op, {"kind": _PRODUCT, "a.zero": int(a.zero), "b.zero": int(b.zero), **fields})


def lookup(op: Value) -> Plan:
    """Plans a lookup table, which serves any chain of unary ops, such as tanh, rsqrt or a change of scale."""

    def fields(buffers: Buffers) -> dict[str, int]:
        return {"count": op.static_size, "flip": flip_of(buffers["out"]), "a.flip": flip_of(buffers["in"])}

    if op.prim is ops.table:
        name, entries = "lookup", op.attrs["entries"]
    else:
        steps = [inner.prim.name for inner in op.attrs["body"].ops if inner.operands]
        name, entries = "requantize" if not steps else steps[0] if len(steps) == 1 else "lookup", table_of(op)
    table = constant(np.roll(entries.array, 128))
    return Plan(f"hvx_{name}", op, {"in": op.operands[0], "table": table}, fields)
