"""Imports matrix products and convolutions."""

import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from converters.diagnostics import NodeError
from converters.importers.builders.windows import PaddedWindow, split_padding
from converters.importers.onnx.ops.windows import (
    OptionalInts,
    channels_first,
    channels_last,
    explicit_window,
    window_over,
)
from converters.importers.onnx.registry import onnx_op
from converters.importers.operands import one_of
from converters.ir import Value, ops
from converters.ir.symbols import (
    Dim,
    guard_number,
    product_of,
    static,
)
from converters.ir.types import require


@onnx_op("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return ops.batched_matmul(a, b)


@onnx_op("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(a.rank == b.rank == 2, f"it takes matrices, got {list(a.shape)} and {list(b.shape)}")
    product = ops.matmul(a.transpose((1, 0)) if transA else a, b.transpose((1, 0)) if transB else b) * alpha
    return product if c is None or beta == 0 else product + c * beta


def conv_attributes(
    x: Value,
    weight: Value,
    *,
    auto_pad: str = "NOTSET",
    dilations: OptionalInts = None,
    group: int = 1,
    kernel_shape: OptionalInts = None,
    pads: OptionalInts = None,
    strides: OptionalInts = None,
) -> tuple[PaddedWindow, int]:
    """Returns a convolution's window and its number of groups."""
    kernel = kernel_shape or [guard_number(n) for n in weight.shape[2:]]
    return window_over(x, kernel, strides, dilations, pads, auto_pad), group


@onnx_op("Conv", like=conv_attributes)
def conv(x: Value, weight: Value, bias: Value | None = None, **attributes: Any) -> Value:
    bias = ops.full(weight.shape[:1], 0, x.dtype) if bias is None else bias
    sliding, groups = conv_attributes(x, weight, **attributes)
    image = sliding.padded(channels_last(x), 0)
    return channels_first(ops.conv(image, channels_last(weight), bias, window=sliding.window, groups=groups))


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: OptionalInts = None,
    group: int = 1,
    kernel_shape: OptionalInts = None,
    output_padding: OptionalInts = None,
    output_shape: OptionalInts = None,
    pads: OptionalInts = None,
    strides: OptionalInts = None,
) -> Value:
    one_of("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    window = explicit_window(kernel_shape or [guard_number(n) for n in weight.shape[2:]], strides, dilations, pads)
    extra = output_padding or [0] * window.rank
    wanted: Sequence[Dim] | None = output_shape[-window.rank :] if output_shape else None
    if wanted is None and auto_pad.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(x.shape[2:], window.strides, strict=True)]
    crops = window.pads
    if wanted is not None:
        axes = zip(x.shape[2:], window.strides, window.extents, extra, wanted, strict=True)
        totals = [static((size - 1) * stride + extent + more - want) for size, stride, extent, more, want in axes]
        crops = tuple(split_padding(n, auto_pad == "SAME_UPPER") if n >= 0 else (0, n) for n in totals)
    window = replace(window, pads=tuple((a, b - more) for (a, b), more in zip(crops, extra, strict=True)))

    # Rearrange [groups × inputs, outputs, *kernel] as [groups × outputs, *kernel, inputs].
    grouped = weight.reshape((group, -1, *weight.shape[1:]))
    filters = ops.move_axis(grouped, 1, -1).reshape((-1, *weight.shape[2:], grouped.shape[1]))
    bias = ops.full(filters.shape[:1], 0, x.dtype) if bias is None else bias
    return channels_first(ops.conv_transpose(channels_last(x), filters, bias, window=window, groups=group))


@onnx_op("Det")
def determinant(x: Value) -> Value:
    """Uses Gaussian elimination with partial pivoting, on all matrices at once."""
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2], "it takes square matrices")

    def formula(x: Value) -> Value:
        rest = x.reshape((product_of(x.shape[:-2]), *x.shape[-2:]))
        product = ops.full((rest.shape[0], 1, 1), 1, x.dtype)
        for _ in range(x.shape[-1]):
            best = ops.argmax(abs(rest[..., :1]), axis=1)
            is_best = ops.equal(ops.iota(rest.shape, 1), best)
            row = ops.sum_(ops.select(is_best, rest, 0), [1])
            pivot, others = row[..., :1], ops.select(is_best, rest[:, :1], rest)[:, 1:]
            product *= ops.select(best > 0, -pivot, pivot)
            rest = others[..., 1:] - others[..., :1] / ops.select(ops.equal(pivot, 0), 1, pivot) * row[..., 1:]
        return product.reshape(x.shape[:-2])

    return ops.in_float32(formula, x)


@onnx_op("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    terms, result = _subscripts(equation, operands)
    labelled = [_diagonals(x, term) for x, term in zip(operands, terms, strict=True)]
    x, labels = labelled[0]
    for index, (other, other_labels) in enumerate(labelled[1:], start=2):
        needed = result + "".join(later for _, later in labelled[index:])
        x, labels = _contract(x, labels, other, other_labels, needed)
    return _arranged(x, labels, result)


def _subscripts(equation: str, operands: Sequence[Value]) -> tuple[list[str], str]:
    """Spells out each ellipsis with digits, and the result where it is implicit."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    require(len(terms) == len(operands), f"the equation has {len(terms)} operands, the node {len(operands)}")
    spans = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    if max(spans) > len(string.digits):
        raise NodeError("an ellipsis stands for more than 10 axes", "Merge those axes with a Reshape.")
    batch = string.digits[: max(spans)]
    terms = [term.replace("...", batch[len(batch) - span :]) for term, span in zip(terms, spans, strict=True)]
    require(
        all(len(t) == x.rank for t, x in zip(terms, operands, strict=True)),
        "the equation doesn't fit the ranks",
    )
    once = sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1)
    return terms, result.replace("...", batch) if arrow else batch + "".join(once)


def _diagonals(x: Value, labels: str) -> tuple[Value, str]:
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first, last = labels.index(label), labels.rindex(label)
            pair = ops.move_axis(ops.move_axis(x, last, -1), first, -1)
            x = pair.reshape((*pair.shape[:-2], -1))[..., :: x.shape[first] + 1]
            labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + label
    return x, labels


def _arranged(x: Value, labels: str, wanted: str) -> Value:
    """Sums over the labels that are not wanted, and orders the rest."""
    summed = [axis for axis, label in enumerate(labels) if label not in wanted]
    kept = [labels.index(label) for label in wanted]
    return ops.sum_(x, summed).transpose(kept + summed).reshape([x.shape[axis] for axis in kept])


def _contract(a: Value, a_labels: str, b: Value, b_labels: str, needed: str) -> tuple[Value, str]:
    batch = "".join(label for label in a_labels if label in b_labels and label in needed)
    inner = "".join(label for label in a_labels if label in b_labels and label not in needed)
    rows = "".join(label for label in a_labels if label not in b_labels and label in needed)
    columns = "".join(label for label in b_labels if label not in a_labels and label in needed)
    sizes = dict(zip(a_labels, a.shape, strict=True))
    sizes |= {label: n for label, n in zip(b_labels, b.shape, strict=True) if sizes.get(label, 1) == 1}

    def as_matrices(x: Value, labels: str, *groups: str) -> Value:
        order = "".join(groups)
        whole = ops.broadcast(_arranged(x, labels, order), shape=[sizes[label] for label in order])
        return whole.reshape([product_of(sizes[label] for label in group) for group in groups])

    product = ops.batched_matmul(
        as_matrices(a, a_labels, batch, rows, inner), as_matrices(b, b_labels, batch, inner, columns)
    )
    return product.reshape([sizes[label] for label in batch + rows + columns]), batch + rows + columns
