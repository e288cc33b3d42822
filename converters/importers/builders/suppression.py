"""Builds non-maximum suppression: a loop that takes the best box of every class at once, until none is left."""

import math
from dataclasses import dataclass

from converters.ir import Value, constant, ops
from converters.ir.types import I32


@dataclass(frozen=True)
class Boxes:
    """The edges of boxes, each as [images, 1, boxes]."""

    top: Value
    left: Value
    bottom: Value
    right: Value

    @property
    def area(self) -> Value:
        return (self.right - self.left) * (self.bottom - self.top)

    def at(self, places: Value) -> "Boxes":
        """Picks one box for each of the indices `places`, which are [images, classes, 1]."""
        flat = ops.iota(places.shape, 0) * self.top.shape[2] + places
        sides = self.top, self.left, self.bottom, self.right
        return Boxes(*(ops.gather(side.reshape((-1,)), flat, axis=0) for side in sides))

    def overlap_more_than(self, other: "Boxes", share: Value) -> Value:
        """True where the intersection over union exceeds `share`. A box without an area overlaps nothing."""
        width = ops.minimum(self.right, other.right) - ops.maximum(self.left, other.left)
        height = ops.minimum(self.bottom, other.bottom) - ops.maximum(self.top, other.top)
        common = width * height
        have_areas = (width > 0) & (height > 0) & (self.area > 0) & (other.area > 0)
        return have_areas & (common / (self.area + other.area - common) > share)


def best_boxes(
    boxes: Boxes, scores: Value, are_candidates: Value, overlap: Value, room: int, limit: Value | int
) -> tuple[Value, Value]:
    """Returns the indices of up to `limit` boxes, as [images, classes, room], and their number, as [images, classes,
    1].

    `scores` is [images, classes, boxes]. The first of equal scores wins.
    """
    rows, places = scores.shape[:2], ops.iota(scores.shape, 2)

    def goes_on(state: list[Value]) -> Value:
        turn, are_left, *_ = state
        return (turn < ops.minimum(constant(room, I32), limit)) & ops.max_(are_left, [0, 1, 2]).reshape(())

    def take_best(state: list[Value]) -> list[Value]:
        turn, are_left, taken, counts = state
        are_best = are_left & ops.equal(scores, ops.max_(ops.select(are_left, scores, -math.inf), [2]))
        best = ops.reduce(ops.select(are_best, places, scores.shape[2] - 1), kind="min", axes=[2])
        are_gone = ops.equal(places, best) | boxes.overlap_more_than(boxes.at(best), overlap)
        taken = ops.select(ops.equal(ops.iota((room,), 0), turn), best, taken)
        return [turn + 1, are_left & ~are_gone, taken, counts + ops.max_(are_best, [2]).astype(I32)]

    empty = [ops.full((*rows, length), 0, I32) for length in (room, 1)]
    first = [constant(0, I32), ops.broadcast_to(are_candidates, scores.shape), *empty]
    _, _, taken, counts = ops.while_loop(first, goes_on, take_best)
    return taken, counts
