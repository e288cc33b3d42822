"""Imports TFLite_Detection_PostProcess, the custom operator that ends SSD and EfficientDet models."""

import math
from collections.abc import Sequence
from typing import Any

from converters.formats.tflite.loading import DETECTION
from converters.importers.builders.suppression import Boxes, best_boxes
from converters.importers.tflite.grids import dequantized
from converters.importers.tflite.node import Node, any_op
from converters.ir import Value, constant, ops
from converters.ir.symbols import static
from converters.ir.types import F32, I32, require


def _decoded(offsets: Value, anchors: Value, scales: Sequence[float]) -> Boxes:
    """Decodes boxes from their offsets and anchors. A row of either starts with y, x, height and width."""
    dy, dx, dh, dw = (offsets[:, n : n + 1].reshape((1, 1, -1)) / scale for n, scale in enumerate(scales))
    y, x, height, width = (anchors[:, n : n + 1].reshape((1, 1, -1)) for n in range(4))
    y, x = dy * height + y, dx * width + x
    half_height, half_width = 0.5 * ops.exp(dh) * height, 0.5 * ops.exp(dw) * width
    return Boxes(y - half_height, x - half_width, y + half_height, x + half_width)


def _by_best_class(
    boxes: Boxes, scores: Value, least: float, overlap: Value, most: int, classes_each: int
) -> tuple[Value, Value, Value]:
    """Suppresses boxes across all classes. Returns each detection's box and class, and the number of detections."""
    best = ops.max_(scores, [1]).reshape((1, 1, -1))
    taken, count = best_boxes(boxes, best, best >= least, overlap, most, most)
    own_scores = ops.gather(scores, taken.reshape((most,)), axis=0)
    classes = ops.argsort(own_scores, axis=1, descending=True, count=classes_each)
    return ops.broadcast_to(taken.reshape((most, 1)), classes.shape), classes, count


def _class_by_class(
    boxes: Boxes, scores: Value, least: float, overlap: Value, most: int, room: int
) -> tuple[Value, Value, Value]:
    by_class = scores.transpose((1, 0)).reshape((1, scores.shape[1], -1))
    taken, counts = best_boxes(boxes, by_class, by_class >= least, overlap, room, room)
    found = ops.select(ops.iota((room,), 0) < counts, ops.take_along(by_class, taken, 2), -math.inf).reshape((-1,))
    found = ops.pad_axis(found, 0, 0, max(most - found.static_size, 0), -math.inf)
    order = ops.argsort(found, axis=0, descending=True, count=most).reshape((most, 1))
    count = ops.minimum(ops.sum_(counts, [0, 1, 2]), most)
    return ops.gather(taken.reshape((-1,)), order, axis=0), order / constant(room, I32), count


@any_op(DETECTION)
def detections(
    offsets: Value,
    scores: Value,
    anchors: Value,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
    node: Node,
    **_: Any,
) -> list[Value]:
    """Returns boxes, classes, scores, and the number of detections. The unused rows are zeros."""
    offsets, scores, anchors = (
        dequantized(x, grid) if grid and x.dtype != F32 else x
        for x, grid in zip((offsets, scores, anchors), node.input_grids, strict=True)
    )
    require(offsets.rank == scores.rank == 3 and anchors.rank == 2, "its boxes and scores need rank 3, its anchors 2")
    require(offsets.shape[0] == scores.shape[0] == 1, "it takes one image at a time")
    require(static(scores.shape[2]) - num_classes in (0, 1), f"its scores do not fit {num_classes} classes")
    require(
        min(max_detections, detections_per_class, num_classes) > 0,
        "max_detections, detections_per_class and num_classes must be positive",
    )
    require(0 < max_classes_per_detection <= num_classes, f"max_classes_per_detection is not in 1..{num_classes}")

    boxes = _decoded(offsets.reshape(offsets.shape[1:]), anchors, (y_scale, x_scale, h_scale, w_scale))
    scores = scores.reshape(scores.shape[1:])[:, -num_classes:]  # Drop the background class.
    common = boxes, scores, nms_score_threshold, constant(nms_iou_threshold, F32), max_detections
    if use_regular_nms:
        places, classes, count = _class_by_class(*common, min(detections_per_class, max_detections))
    else:
        places, classes, count = _by_best_class(*common, max_classes_per_detection)

    is_found = ops.broadcast_to(ops.iota(places.shape, 0) < count.reshape(()), places.shape)
    sides = (boxes.top, boxes.left, boxes.bottom, boxes.right)
    corners = ops.gather(ops.stack([side.reshape((-1,)) for side in sides], 1), places, axis=0)
    chosen = ops.gather(scores.reshape((-1,)), places * num_classes + classes, axis=0)
    results = [
        ops.select(is_found.reshape((*places.shape, 1)), corners, 0).reshape((1, -1, 4)),
        *(ops.select(is_found, x, 0).reshape((1, -1)) for x in (classes.astype(F32), chosen)),
    ]
    unused = max_detections * max_classes_per_detection - places.static_size
    return [*(ops.pad_axis(x, 1, 0, unused, 0) for x in results), count.reshape((1,)).astype(F32)]
