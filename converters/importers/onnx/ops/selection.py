"""Imports the operators whose output shape depends on data."""

import math
from collections.abc import Sequence

from converters.diagnostics import NodeError
from converters.importers.builders.compaction import first_above, running_count, true_places
from converters.importers.builders.suppression import Boxes, best_boxes
from converters.importers.onnx.registry import onnx_op
from converters.importers.operands import axis_in
from converters.importers.run_time import measured
from converters.ir import Value, constant, ops
from converters.ir.builder import primitive
from converters.ir.symbols import Dim, Size, guard_min, most_of, product_of, static
from converters.ir.types import BOOL, I32, I64, TensorType, require

_MOST_SORTED_COLUMNS = 64


@primitive()
def true_coordinates(mask: Value, *, count: Dim) -> TensorType:
    """Gives the coordinates of a mask's true elements, as [count, rank].

    It stays one op during the import, so that ScatterND can recognise a masked assignment.
    """
    return TensorType(I64, (count, mask.rank))


@true_coordinates.decomposition
def _coordinates_by_bisection(mask: Value, *, count: Dim) -> Value:
    place, columns = first_above(running_count(mask.reshape((-1,))), ops.iota((count,), 0)), list[Value]()
    for length in reversed(mask.shape[1:]):
        rest = place / ops.maximum(constant(length, I32), 1)
        columns.insert(0, place - rest * length)
        place = rest
    return ops.stack([place, *columns], 1).astype(I64)


@onnx_op("NonZero")
def non_zero(x: Value) -> Value:
    """Treats a scalar as a vector, as ONNX Runtime does."""
    mask = (x if x.dtype == BOOL else ~ops.equal(x, 0)).reshape(x.shape or (1,))
    count = measured(ops.sum_(mask.astype(I32), range(mask.rank)), most_of(mask.size))
    return true_coordinates(mask, count=count).transpose((1, 0))


@onnx_op("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    require(condition.rank == 1 and condition.dtype == BOOL, "its condition is not a boolean vector")
    x, axis = (x.reshape((-1,)), 0) if axis is None else (x, axis_in(axis, x.rank))
    return ops.gather(x, true_places(condition[: guard_min(condition.size, x.shape[axis])]), axis=axis)


def _sorted_order(rows: Value) -> Value:
    """Returns the lexicographic order of a matrix's rows, by stable sorts from the last column to the first."""
    length, columns = rows.shape[0], static(rows.shape[1])
    if columns > _MOST_SORTED_COLUMNS:
        reason = f"it compares slices of {columns} elements, and up to {_MOST_SORTED_COLUMNS} are supported"
        raise NodeError(reason, 'Cut the model before it with the option "cut_outputs".')
    order = ops.iota((length,), 0)
    for column in reversed(range(columns)):
        keys = ops.gather(rows[:, column : column + 1].reshape((length,)), order, axis=0)
        order = ops.gather(order, ops.argsort(keys, axis=0, descending=False, count=length), axis=0)
    return order


def _inverse(order: Value) -> Value:
    return ops.argsort(order, axis=0, descending=False, count=order.size)


@onnx_op("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> Sequence[Value]:
    x, axis = (x.reshape((-1,)), 0) if axis is None else (x, axis_in(axis, x.rank))
    length, width = x.shape[axis], product_of(ops.replaced(x.shape, axis, 1))
    rows = ops.move_axis(x.astype(I32) if x.dtype == BOOL else x, axis, 0).reshape((length, width))
    order, place = _sorted_order(rows), ops.iota((length,), 0)
    this, earlier = (ops.gather(rows, ops.gather(order, at, axis=0), axis=0) for at in (place, place - 1))
    is_new = ops.max_(~ops.equal(this, earlier), [1]).reshape((length,)) | ops.equal(place, 0)

    starts = true_places(is_new)
    following = ops.iota(starts.shape, 0) + 1
    counts = ops.select(following < starts.size, ops.gather(starts, following, axis=0), length) - starts
    firsts = ops.gather(order, starts, axis=0)
    numbers = ops.gather(running_count(is_new) - 1, _inverse(order), axis=0)
    if not sorted:
        by_appearance = _inverse(firsts)
        firsts, counts = ops.gather(firsts, by_appearance, axis=0), ops.gather(counts, by_appearance, axis=0)
        numbers = ops.gather(_inverse(by_appearance), numbers, axis=0)
    return ops.gather(x, firsts, axis=axis), firsts.astype(I64), numbers.astype(I64), counts.astype(I64)


def _boxes(numbers: Value, are_centered: bool) -> Boxes:
    a, b, c, d = (numbers[:, :, n : n + 1].transpose((0, 2, 1)) for n in range(4))
    if are_centered:
        return Boxes(b - d / 2, a - c / 2, b + d / 2, a + c / 2)
    return Boxes(ops.minimum(a, c), ops.minimum(b, d), ops.maximum(a, c), ops.maximum(b, d))


@onnx_op("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    require(boxes.rank == scores.rank == 3 and boxes.shape[2] == 4, "it needs [images, boxes, 4] and their scores")
    images, classes, length = scores.shape
    room = most_of(length) if limit is not None else 0
    room = min(room, max(limit.array.item(), 0)) if limit is not None and limit.is_constant else room
    if limit is None or room == 0 or scores.size == 0:
        return ops.full((0, 3), 0, I64)
    are_candidates = ops.full(scores.shape, True, BOOL) if least_score is None else scores > least_score.reshape(())
    if isinstance(length, Size):  # There may be no boxes, so one is added that is never taken.
        boxes, scores = ops.pad_axis(boxes, 1, 0, 1, 0), ops.pad_axis(scores, 2, 0, 1, -math.inf)
        are_candidates = ops.pad_axis(are_candidates, 2, 0, 1, False)
    taken, counts = best_boxes(
        _boxes(boxes, bool(center_point_box)),
        scores,
        are_candidates,
        constant(0, boxes.dtype) if overlap is None else overlap.reshape(()),
        room,
        ops.clip(limit.reshape(()), 0, room).astype(I32),
    )
    counts = counts.reshape((-1,))
    ends = ops.cumulative(counts, kind="sum", axis=0)
    place = ops.iota((measured(ops.sum_(counts, [0]), most_of(images * classes) * room),), 0)
    row = first_above(ends, place)
    box = ops.gather(taken.reshape((-1,)), row * room + place - ops.gather(ends - counts, row, axis=0), axis=0)
    image = row / ops.maximum(constant(classes, I32), 1)
    return ops.stack([image, row - image * classes, box], 1).astype(I64)
