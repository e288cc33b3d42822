"""Plans the kernel for quantized attention, which reads each head where the projections left it. See c/heads.h."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from converters.ir import Graph, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building, primitive
from converters.ir.graph import in_order
from converters.ir.rewrite import inline, substituted
from converters.ir.types import I32, highest
from converters.loops.fusion import work_of
from converters.passes import decline_unless
from converters.passes.attention import over_scores
from converters.passes.quantized_lowering.fixed_point import multiplier_and_shift
from converters.passes.quantized_lowering.layers import LayerForm
from converters.targets.hexagon.kernels.head_layouts import WIDEST, HeadLayout
from converters.targets.hexagon.kernels.projection import LANES
from converters.targets.hexagon.kernels.record import Buffers, Plan, defined_in
from converters.targets.hexagon.layers.sixteen_bits import dropped_bits
from converters.targets.hexagon.vectors.forms import MASKED, SoftmaxForm, linear_form

_MOST_ADDENDS, _MOST_FACTORS = (defined_in("heads.h", f"HEAD_MOST_{name}") for name in ("ADDENDS", "FACTORS"))
ADDED = ("first_addend", "second_addend", "mask")


def _is(op: Value, *kinds: ops.QuantizedKind) -> bool:
    return op.prim is ops.quantized and op.attrs["kind"] in kinds


def _unshaped(x: Value) -> Value:
    return x.operands[0] if x.prim is ops.reshape and x.shape[-1:] == x.operands[0].shape[-1:] else x


@dataclass(frozen=True)
class QuantizedAttention:
    """The fused quantized ops of softmax(queries × keys + addends) × values."""

    scores: Value
    sums: Sequence[tuple[Value, int]]  # Each linear op on the scores, and which of its operands they are.
    softmax: Value
    mix: Value

    @classmethod
    def ending_in(cls, mix: Value) -> "QuantizedAttention | None":
        if not _is(mix, "matmul") or not _is(softmax := _unshaped(mix.operands[0]), "softmax"):
            return None

        def back_from(x: Value, sums: list[tuple[Value, int]]) -> QuantizedAttention | None:
            if _is(x := _unshaped(x), "matmul") and x.shape == mix.operands[0].shape:
                return cls(x, sums, softmax, mix)
            if x.size != softmax.size or len(sums) == _MOST_ADDENDS or not _is(x, "add", "subtract", "affine", "unary"):
                return None
            places = (place for place in range(len(x.attrs["inputs"])) if x.operands[place].shape == x.shape)
            return next(filter(None, (back_from(x.operands[place], [(x, place), *sums]) for place in places)), None)

        is_over_keys = tuple(ops.core_attributes(softmax)["axes"]) == (softmax.rank - 1,)
        return back_from(softmax.operands[0], []) if is_over_keys else None

    @property
    def ops(self) -> list[Value]:
        return [self.scores, *(op for op, _ in self.sums), self.softmax, self.mix]


@primitive()
def fused_ops(*operands: Value, body: Graph, multiply_adds: int) -> TensorType:
    """Stands for several ops that one kernel computes."""
    return next(iter(body.outputs.values())).type


fused_ops.decomposition(lambda *operands, body, multiply_adds: inline(body, operands)[0])


def _as_one_op(result: Value, leaves: Sequence[Value], multiply_adds: int) -> Value:
    fresh = {x: parameter(x.type) for x in leaves if not x.is_constant}
    with building():
        body = Graph({f"x{n}": x for n, x in enumerate(fresh.values())}, {"y": substituted([result], fresh)[0]})
    return fused_ops(*fresh, body=body, multiply_adds=multiply_adds)


class _Rescaling(NamedTuple):
    """The fields of a `head_rescaling`."""

    dropped: int
    limit: int
    lift: int
    multiplier: int
    down: int
    zero: int
    low: int
    high: int


def _rescaling(product: Value) -> _Rescaling:
    (a, b), output = product.attrs["inputs"], product.attrs["output"]
    decline_unless(b.per_tensor and not product.operands[2].array.any(), "a product has a bias, or scales by channel")
    dropped = int(dropped_bits(product, LayerForm.of(product)).max())
    multiplier, shift = multiplier_and_shift(
        ratio := float(a.scale) * float(b.scale) / float(output.scale) * 2**dropped
    )
    decline_unless(ratio < 2**8, "a product's output is far finer than its inputs")
    lift, ends = max(32 - int(shift), 0), (int(output.zero), output.low, output.high)
    return _Rescaling(dropped, 2**30 >> lift, lift, int(multiplier), int(shift) + lift - 32, *ends)


def _in_tiles(x: Value, keys: int) -> Value:
    """Rearranges words [*batch, queries, keys] as [*batch, tile, key, 32 queries]. Any axis may be broadcast."""
    *batch, queries, _ = x.static_shape
    rows = ops.broadcast_to(x, (*batch, LANES if queries == 1 else queries, keys))
    tiles = ops.pad_axis(rows, len(batch), 0, -rows.static_shape[-2] % LANES, 0).reshape((*batch, -1, LANES, keys))
    return ops.move_axis(tiles, -1, -2)


def _as_limits(allowed: Value) -> Value:
    """Turns a mask into the largest score that each key may have."""
    return ops.select(allowed, constant(highest(I32), I32), constant(MASKED, I32))


def _added(found: QuantizedAttention) -> tuple[dict[str, Value], list[int], list[Value]]:
    """Returns the addends and the mask, the numbers of the sums, and the values that all of them are made of."""
    tensors, numbers, sources = {}, list[int](), list[Value]()
    for name, (op, place) in zip(ADDED, found.sums, strict=False):
        form, others = linear_form(op), [n for n in range(len(op.attrs["inputs"])) if n != place]
        decline_unless(np.ptp(form.factors[place]) == 0, "its scores are scaled unevenly")
        terms = [form.term(n, op.operands[n]) for n in others]
        tensors[name] = over_scores(sum(terms, constant(form.offset, I32)), op, found.scores)
        numbers += [int(form.factors[place].flat[0]), form.shift, form.output.low, form.output.high]
        sources += [op.operands[n] for n in others]
    for allowed in found.softmax.operands[1:]:
        tensors["mask"] = over_scores(_as_limits(allowed), found.softmax, found.scores)
        sources.append(allowed)
    return tensors, numbers + [0] * (4 * _MOST_ADDENDS - len(numbers)), sources


def attention(result: Value) -> Plan:
    """Plans attention that ends in its second product, or in a transpose of that which keeps the channels last."""
    mix = result.operands[0] if result.prim is ops.transpose else result
    found = QuantizedAttention.ending_in(mix)
    assert found
    (queries, keys, _), values = found.scores.operands, mix.operands[1]
    decline_unless(max(queries.static_shape[-1], mix.static_shape[-1]) <= WIDEST, f"its heads are over {WIDEST} wide")
    form, weight_grid = SoftmaxForm.of(found.softmax), found.softmax.attrs["output"]
    is_read_as_written = weight_grid.zero == mix.attrs["inputs"][0].zero
    decline_unless(weight_grid.low <= weight_grid.zero and is_read_as_written, "its weights have no exact zero")

    layout, (added, sums, sources) = HeadLayout.of(queries, keys, values, mix, result), _added(found)
    if not added:
        layout, allowed = layout.with_lanes_filled()
        added = {} if allowed is None else {"mask": _as_limits(constant(allowed))}
    added = {name: _in_tiles(x, layout.keys.count) for name, x in added.items()}

    grids = *found.scores.attrs["inputs"], mix.attrs["inputs"][1]
    first, second = map(_rescaling, (found.scores, mix))
    numbers = [*(int(grid.zero) for grid in grids), *first, *second, *sums]
    numbers += [*astuple(form)[:-1], weight_grid.high - int(weight_grid.zero), *form.factors]
    read = {name: view.stored for name, view in layout.views.items() if name != "out"}
    operands = read | added | {"numbers": constant(numbers + [0] * (_MOST_FACTORS - len(form.factors)), I32)}
    operands |= {name: operands["numbers"] for name in ADDED if name not in added}

    lifts = first.lift > 0 or second.lift > 0
    sizes = {"weight_item": weight_grid.dtype.itemsize, "addends": len(found.sums), "masked": int("mask" in added)}
    sizes |= {
        "degree": len(form.factors) - 1,
        "coarse": int(form.is_coarse),
        "lifts": int(lifts),
    }
    strides = {name: view.strides[:-1] for name, view in layout.views.items()}
    for number, name in enumerate(ADDED):
        if (x := added.get(name)) is not None:
            shape = x.static_shape
            strides[name] = [math.prod(shape[axis + 1 :]) * (shape[axis] > 1) for axis in range(len(layout.batch))]
            sizes[f"tile_steps[{number}]"] = layout.keys.count * (shape[-3] > 1)

    stored = {*read.values(), *sources}
    leaves = [x for x in in_order([result], stop=stored.__contains__) if x in stored]
    meaning = _as_one_op(result, leaves, work_of(found.scores) + work_of(mix))
    starts = {name: view.start for name, view in layout.views.items()}

    def fields(buffers: Buffers) -> dict[str, int]:
        return sizes | layout.fields(buffers)

    return Plan("hvx_heads", meaning, operands, fields, layout.scratch_bytes, layout.batch, strides, starts)
