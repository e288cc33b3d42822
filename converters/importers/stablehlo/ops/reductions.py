"""Imports reductions, windows and sorting. Common regions become primitives; any other is applied to whole tensors."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from converters.importers.builders.windows import PaddedWindow, Pair, padded
from converters.importers.mlir.walker import MlirNode, Region
from converters.importers.operands import dims, ints
from converters.importers.stablehlo.ops.elementwise import compare
from converters.importers.stablehlo.ops.indexing import scattered
from converters.importers.stablehlo.ops.movement import Ints, counting_up, pads_of
from converters.importers.stablehlo.ops.regions import ScalarFunction
from converters.importers.stablehlo.ops.table import stablehlo_op
from converters.ir import Array, Value, constant, ops
from converters.ir.builder import uniform_value
from converters.ir.symbols import Dim, is_symbolic, product_of, static
from converters.ir.types import BOOL, I8, I32, highest, is_float, lowest


def _split(
    operands: Sequence[Value], node: MlirNode, region: Region
) -> tuple[list[Value], list[Value], ScalarFunction]:
    """Returns the tensors and their initial values, in the types that the region computes in, and the region."""
    count = len(operands) // 2
    dtypes = [node.walker.dtype_of(type) for type in node.operation.results.values()]
    widened = [x.astype(dtype) for x, dtype in zip(operands, dtypes * 2, strict=True)]
    return widened[:count], widened[count:], ScalarFunction.of(region, dtypes * 2)


def _is_neutral(initial: Value, kind: ops.ReduceKind | None) -> bool:
    return kind is not None and uniform_value(initial) == ops.identity_of(kind, initial.dtype)


def _with_initial(total: Value, initial: Value, kind: ops.ReduceKind) -> Value:
    return total if _is_neutral(initial, kind) else ops.combiner_of(kind, total.dtype)(total, initial)


def _as_argmax(tensors: list[Value], initial: list[Value], body: ScalarFunction, axis: int) -> list[Value] | None:
    """Recognises JAX's argmax and argmin: a reduction of values and indices where NaN, then the lower index, wins."""
    (x, positions), (a, i, b, j) = tensors, body.arguments
    if positions.is_constant:
        counts_up = bool((positions.array == ops.iota(positions.shape, axis).array).all())
    else:
        counts_up = positions is counting_up(positions.shape, axis, positions.dtype)
    ends: list[tuple[str, ops.ReduceKind, float]] = [("GT", "max", lowest(x.dtype)), ("LT", "min", highest(x.dtype))]
    for direction, kind, worst in ends if counts_up and x.dtype != BOOL and x.size != 0 else ():
        wins = compare(a, b, comparison_direction=direction) | ops.is_nan(a)
        keeps = wins | (ops.equal(a, b) & (i < j))
        is_it = body.results == [ops.select(wins, a, b), ops.select(keeps, i, j)]
        if is_it and [uniform_value(start) for start in initial] == [worst, 0]:
            ranked = x if kind == "max" else -x if is_float(x.dtype) else ~x
            return [ops.reduce(x, kind=kind, axes=[axis]), ops.argmax(ranked, axis=axis).astype(positions.dtype)]
    return None


@stablehlo_op("reduce")
def reduce(*operands: Value, dimensions: Ints, node: MlirNode) -> list[Value]:
    tensors, initial, body = _split(operands, node, node.regions[0])
    shape = [size for axis, size in enumerate(tensors[0].shape) if axis not in dimensions]
    if kind := body.kind:
        total = ops.reduce(tensors[0], kind=kind, axes=dimensions)
        return [_with_initial(total, initial[0], kind).reshape(shape)]
    if len(tensors) == 2 and len(dimensions) == 1 and (found := _as_argmax(tensors, initial, body, *dimensions)):
        return [x.reshape(shape) for x in found]
    if tensors[0].size == 0:
        return [ops.broadcast_to(x, shape) for x in initial]
    order = [*sorted(dimensions), *(axis for axis in range(tensors[0].rank) if axis not in dimensions)]
    rows = [x.transpose(order).reshape((-1, product_of(shape))) for x in tensors]
    while (count := static(rows[0].shape[0])) > 1:  # Each round combines neighbours, so the order is kept.
        pairs = body(*(x[: count - 1 : 2] for x in rows), *(x[1::2] for x in rows))
        rows = [ops.concat(pair, x[count - count % 2 :], axis=0) for pair, x in zip(pairs, rows, strict=True)]
    return [x.reshape(shape) for x in body(*initial, *rows)]


def _window(sizes: Sequence[Dim], strides: Ints | None, dilations: Ints | None, pads: Sequence[Pair]) -> PaddedWindow:
    plain = ops.Window.plain(tuple(map(static, sizes)))
    window = replace(plain, strides=tuple(strides or plain.strides), dilations=tuple(dilations or plain.dilations))
    return PaddedWindow.of(window, pads)


def _taps(x: Value, window: ops.Window) -> Iterator[Value]:
    """Yields what each position of the window sees of a padded tensor. The window has all the tensor's axes."""
    return (tap.reshape(tap.shape[1:-1]) for tap in window.taps(x.reshape((1, *x.shape, 1))))


def _pooled(x: Value, window: ops.Window, kind: ops.ReduceKind) -> Value:
    moving = [n for n in range(x.rank) if window.only(n) != ops.Window.plain((1,))]
    if not moving:
        return x
    # Pools are channels-last. For NCHW, this transpose cancels the one after a convolution.
    batch = [] if 0 in moving else [0]
    order = [*batch, *moving, *(axis for axis in range(len(batch), x.rank) if axis not in moving)]
    turned, first, end = x.transpose(order), len(batch), len(batch) + len(moving)
    images = turned.reshape((product_of(turned.shape[:first]), *turned.shape[first:end], -1))
    pooled = ops.pool(images, kind=kind, window=window.only(*moving))
    return pooled.reshape((*turned.shape[:first], *pooled.shape[1:-1], *turned.shape[end:])).transpose(
        ops.inverse(order)
    )


def _as_cumulative(x: Value, kind: ops.ReduceKind, sizes: Sequence[Dim], pads: Sequence[Pair]) -> Value | None:
    """Recognises a running sum or product: a window as long as its axis, padded on one side."""
    moving = [axis for axis in range(x.rank) if (sizes[axis], pads[axis]) != (1, (0, 0))]
    if len(moving) == 1 and kind in ("sum", "product") and sizes[axis := moving[0]] == x.shape[axis]:
        for pair, flipped in (((sizes[axis] - 1, 0), []), ((0, sizes[axis] - 1), moving)):
            if pads[axis] == pair:
                return ops.reverse(ops.cumulative(ops.reverse(x, axes=flipped), kind=kind, axis=axis), axes=flipped)
    return None


def _reduce_windows(
    parts: tuple[list[Value], list[Value], ScalarFunction],
    sizes: Sequence[Dim],
    strides: Ints | None,
    steps: Ints | None,
    dilations: Ints | None,
    pads: Sequence[Pair],
) -> list[Value]:
    tensors, initial, body = parts
    if not sizes:
        return body(*initial, *tensors)
    kind, steps = body.kind, steps or [1] * len(sizes)
    is_neutral, is_dense = _is_neutral(initial[0], kind), max(*steps, *(strides or ()), *(dilations or ()), 1) == 1
    if kind and is_neutral and is_dense and (running := _as_cumulative(tensors[0], kind, sizes, pads)) is not None:
        return [running]
    window = _window(sizes, strides, dilations, pads).window
    if not is_neutral or max(steps) > 1 or is_symbolic(pads) or min(map(min, window.pads)) < 0:
        tensors = [padded(x, filler, pads, steps) for x, filler in zip(tensors, initial, strict=True)]
        window = window.unpadded()
    if kind:
        return [_with_initial(_pooled(tensors[0], window, kind), initial[0], kind)]
    totals = initial
    for seen in zip(*(_taps(x, window) for x in tensors), strict=True):
        totals = body(*totals, *seen)
    return totals


def dynamic_reduce_window(operands: Sequence[Value], node: MlirNode) -> list[Value]:
    """Imports JAX's custom call, whose last operands are the attributes of `reduce_window`."""
    *data, sizes, strides, steps, dilations, padding = operands
    reducer = partial(node.walker.call, next(iter(node.operation.attributes.get("called_computations", ())), None))
    numbers = ints(strides, "strides"), ints(steps, "dilations"), ints(dilations, "dilations")
    return _reduce_windows(_split(data, node, reducer), dims(sizes, "window"), *numbers, pads_of(padding, data[0].rank))


@stablehlo_op("reduce_window")
def reduce_window(
    *operands: Value,
    window_dimensions: Ints,
    window_strides: Ints | None = None,
    base_dilations: Ints | None = None,
    window_dilations: Ints | None = None,
    padding: Array | None = None,
    node: MlirNode,
) -> list[Value]:
    parts, pads = _split(operands, node, node.regions[0]), pads_of(padding, len(window_dimensions))
    if 0 in (node.type.shape or ()):
        return [ops.full(node.shape, 0, x.dtype) for x in parts[0]]
    return _reduce_windows(parts, window_dimensions, window_strides, base_dilations, window_dilations, pads)


@stablehlo_op("select_and_scatter")
def select_and_scatter(
    x: Value,
    source: Value,
    initial: Value,
    *,
    window_dimensions: Ints,
    window_strides: Ints | None = None,
    padding: Array | None = None,
    node: MlirNode,
) -> Value:
    window = _window(window_dimensions, window_strides, None, pads_of(padding, x.rank)).window
    keeps, ones = ScalarFunction.of(node.regions[0], [x.dtype] * 2), [1] * x.rank
    places = ops.padded(ops.iota((x.size,), 0).reshape(x.shape), constant(-1, I32), window.pads, ones)
    values = ops.padded(x, constant(0, x.dtype), window.pads, ones)
    (best, chosen), *others = zip(_taps(values, window), _taps(places, window), strict=True)
    for value, place in others:  # Padding is never chosen.
        changes = (place >= 0) & ((chosen < 0) | ~keeps(best, value)[0])
        best, chosen = ops.select(changes, value, best), ops.select(changes, place, chosen)
    rows, updates = ops.broadcast_to(initial, (x.size, 1)), source.reshape((chosen.size, 1))
    body = ScalarFunction.of(node.regions[1], [node.dtype] * 2)
    (result,) = scattered([rows.astype(node.dtype)], chosen.reshape((-1,)), [updates.astype(node.dtype)], body, False)
    return result.reshape(x.shape)


def _plain_order(body: ScalarFunction) -> tuple[int, bool] | None:
    """Recognises a lexicographic comparison. Returns its number of keys and whether it descends, or None."""

    def compared(key: int, direction: str) -> Value:
        a, b = body.arguments[2 * key : 2 * key + 2]
        if is_float(a.dtype):  # JAX makes both zeros equal, and all NaNs too.
            a, b = (ops.select(ops.is_nan(x), math.nan, ops.select(ops.equal(x, 0), 0, x)) for x in (a, b))
        return compare(a, b, comparison_direction=direction, compare_type="TOTALORDER")

    for count, direction in itertools.product(range(1, len(body.arguments) // 2 + 1), ("LT", "GT")):
        precedes = compared(count - 1, direction)
        for key in reversed(range(count - 1)):
            precedes = compared(key, direction) | (compared(key, "EQ") & precedes)
        if body.results == [precedes]:
            return count, direction == "GT"
    return None


@stablehlo_op("sort")
def sort(*tensors: Value, dimension: int = -1, is_stable: bool = False, node: MlirNode) -> list[Value]:
    axis, dtypes = dimension % tensors[0].rank, [x.dtype for x in tensors for _ in range(2)]
    body, length = ScalarFunction.of(node.regions[0], dtypes), tensors[0].shape[axis]
    if tensors[0].size == 0:
        return list(tensors)

    def precedes(a: Sequence[Value], b: Sequence[Value]) -> Value:
        return body(*itertools.chain(*zip(a, b, strict=True)))[0]

    if not (plain := _plain_order(body)):
        order = ops.sorting_network(tensors, axis, precedes, as_loop=True)
        return [ops.take_along(x, order, axis) for x in tensors]
    for key in reversed(range(plain[0])):  # Each sort is stable, so the last one decides and the earlier break ties.
        ranked = tensors[key].astype(I8) if tensors[key].dtype == BOOL else tensors[key]
        order = ops.argsort(ranked, axis=axis, descending=plain[1], count=length)
        tensors = tuple(ops.take_along(x, order, axis) for x in tensors)
    return list(tensors)
