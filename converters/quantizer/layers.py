"""Divides a float graph into layers: the groups of ops that become one integer op, and so share one precision.

Between layers stand views, which only move or scale a tensor, and keep its integers as they are.
"""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from converters.engines.reference import Arrays
from converters.ir import Graph, Origin, Trait, Value, ops
from converters.ir.builder import uniform_value
from converters.ir.graph import in_order
from converters.ir.symbols import example_of
from converters.ir.types import BOOL, F32, is_float
from converters.passes.quantized_lowering.sink import is_float_cast, keeps_values, with_constant
from converters.quantizer.bounds import bookkeeping, holding_sentinels
from converters.quantizer.masks import RewrittenMasks

Kind = Literal["product", "embedding", "softmax", "norm", "unary", "arithmetic", "join", "test", "cast", "other"]

_PRODUCTS = (ops.conv, ops.conv_transpose, ops.matmul)
_NORMS = (ops.layer_norm, ops.rms_norm)
_ARITHMETIC = (ops.add, ops.subtract, ops.multiply, ops.divide, ops.mean, ops.average_pool, ops.resize, ops.prelu)
_JOINS = (ops.concat, ops.select, ops.maximum, ops.minimum, ops.pad)


@dataclass(frozen=True, eq=False)
class Layer:
    kind: Kind
    ops: Sequence[Value]  # In order.
    reads: Sequence[Value]  # The float tensors that are computed at run time.

    @property
    def result(self) -> Value:
        return self.ops[-1]

    @cached_property
    def core(self) -> Value:
        """The op that gives the layer its kind."""
        heavy = (op for op in self.ops if op.prim in (*_PRODUCTS, *_NORMS, ops.softmax))
        return next(heavy, self.ops[0])

    @property
    def origins(self) -> list[Origin]:
        found = [origin for op in (self.core, *self.ops) for origin in op.origins]
        return list(dict.fromkeys(found)) or [Origin("?", self.core.prim.name)]

    @property
    def bias(self) -> Value | None:
        """The bias of a convolution or a matmul."""
        sums = [op.operands for op in self.ops if op.prim is ops.add]
        return next((x for x in (*self.core.operands[2:], *(sums[0] if sums else ())) if x.is_constant), None)

    @property
    def multiply_adds(self) -> int:
        inner = (x for op in self.ops for region in op.regions for x in region.all_ops)
        return sum(example_of(work) for op in (*self.ops, *inner) if (work := ops.multiply_adds(op)) is not None)

    @property
    def points(self) -> Value | None:
        """The coordinates of a grid sample. They need 16 bits: in 8, a step is a pixel of an image 256 wide."""
        return self.core.operands[1] if self.core.prim is ops.grid_sample else None

    @property
    def gives_probabilities(self) -> bool:
        return self.result.prim in (ops.softmax, ops.sigmoid)


def _is_number(x: Value) -> bool:
    return x.is_constant and x.size == 1


def _tensors_of(op: Value) -> list[Value]:
    return list(dict.fromkeys(x for x in op.operands if not _is_number(x)))


def _view_of(op: Value) -> tuple[Value, float] | None:
    """Returns the tensor whose integers the op only passes on, and the factor on their scale."""
    if not is_float(op.dtype) or not op.operands:
        return None
    x = op.operands[0]
    if op.prim is ops.convert:
        return (x, 1) if is_float(x.dtype) else None
    if op.prim is ops.select:
        kept = [x for x in op.operands[1:] if uniform_value(x) != 0]
        return (kept[0], 1) if len(kept) == 1 and not kept[0].is_constant else None
    if op.prim in (ops.multiply, ops.divide):
        x, number = op.operands[::-1] if op.prim is ops.multiply and x.is_constant else op.operands
        factor = uniform_value(number) if _is_number(number) else None
        return (x, factor if op.prim is ops.multiply else 1 / factor) if factor and 1e-9 < factor < 1e9 else None
    adds_other_values = op.prim is ops.concat or (op.prim is ops.pad and op.attrs["value"] != 0)
    return (x, 1) if keeps_values(op) and not adds_other_values and not x.is_constant else None


def _absorptions(graph: Graph) -> dict[Value, Value]:
    """Maps each op to the operand that its integer form computes along the way, as a clamp does its convolution."""
    found: dict[Value, Value] = {}
    affine: set[Value] = set()  # Norms, and arithmetic with constant tensors. More such arithmetic is free for them.
    for op in (op for op in graph.ops if is_float(op.dtype) and op.operands):
        x, split = op.operands[0], with_constant(op)
        is_bias = False
        if op.prim is ops.softmax:
            absorbs = x.prim is ops.select and (uniform_value(x.operands[2]) or 0) < -1e30
        elif op.prim is ops.clamp:
            is_layer = x.prim in (*_PRODUCTS, *_NORMS) or (x.prim in _ARITHMETIC and len(_tensors_of(x)) > 1)
            absorbs = is_layer or x in found
        elif split:
            x, known = split
            is_bias = op.prim is ops.add and x.prim is ops.matmul and known.size == known.shape[-1]
            absorbs = is_bias or x in affine
        else:
            absorbs = False
        if absorbs and graph.has_one_use(x):
            found[op] = x
        if op.prim in _NORMS or (split and not (is_bias and op in found) and (op in found or split[1].size != 1)):
            affine.add(op)
    return found


def _inside_chains(graph: Graph, candidates: Iterable[Value]) -> set[Value]:
    """Returns the inner values of elementwise chains on one tensor, such as x × sigmoid(x). Each is one table."""
    eligible, inner = set(candidates), {op for op in candidates if not graph.is_output(op)}
    while True:
        starts: dict[Value, Value] = {}
        for op in (op for op in graph.ops if op in eligible):
            own = {starts[x] if x in inner and x in starts else x for x in _tensors_of(op)}
            if len(own) == 1 and is_float((start := own.pop()).dtype) and not start.is_constant:
                starts[op] = start
        still = {op for op in inner & starts.keys() if all(starts.get(x) is starts[op] for x in graph.users[op])}
        if still == inner:
            return inner
        inner = still


def _kind_of(members: Sequence[Value], reads: Sequence[Value]) -> Kind:
    first, last = members[0], members[-1]
    prims = {op.prim for op in members}
    is_chain = len(reads) == 1 and all(Trait.ELEMENTWISE in op.prim.traits for op in members)
    is_chain = is_chain and all(x in members or x in reads for op in members for x in _tensors_of(op))
    if not is_float(last.dtype):
        is_test = (is_chain and last.dtype == BOOL) or last.prim in (ops.argmax, ops.argsort)
        return "test" if is_test else "other"
    if last.dtype != F32:
        return "other"
    if first.prim in _PRODUCTS:
        return "product" if all(bias.is_constant for bias in first.operands[2:]) else "other"
    if first.prim is ops.gather and not reads:
        return "embedding"
    if first.prim is ops.convert and not reads:
        return "cast"
    if ops.softmax in prims or first.prim in _NORMS:
        return "norm" if first.prim in _NORMS else "softmax"
    if is_chain:
        return "unary"
    if first.prim in (*_ARITHMETIC, ops.grid_sample) or (first.prim is ops.reduce and first.attrs["kind"] == "sum"):
        return "arithmetic"
    return "join" if first.prim in _JOINS else "other"


def _inner_values(graph: Graph) -> set[Value]:
    absorptions = _absorptions(graph)
    absorbed = set(absorptions.values())
    elementwise = (op for op in graph.ops if Trait.ELEMENTWISE in op.prim.traits and not is_float_cast(op))
    return absorbed | _inside_chains(graph, [op for op in elementwise if op not in absorbed and op not in absorptions])


def _layer_ending_in(result: Value, inner: set[Value]) -> Layer:
    members = [*(x for x in in_order(result.operands, stop=lambda x: x not in inner) if x in inner), result]
    operands = dict.fromkeys(x for op in members for x in op.operands if x not in members)
    reads = [x for x in operands if is_float(x.dtype) and not x.is_constant]
    return Layer(_kind_of(members, reads), members, reads)


class Layers:
    def __init__(self, masks: RewrittenMasks, samples: Sequence[Arrays], dividing: Set[Value] = frozenset()) -> None:
        """`dividing` are the ops that even out the channels of an activation function's result."""
        self._masks, self._samples, self.dividing = masks, samples, dividing
        self.graph = graph = masks.graph
        self.bounds, self.wide_softmaxes = bookkeeping(graph, samples, masks.input_ranges), masks.wide_softmaxes
        self.sentinels = holding_sentinels(graph, self.bounds)
        self.views: dict[Value, tuple[Value, float]] = {}
        self.all: list[Layer] = []
        inner = _inner_values(graph)
        for op in (op for op in graph.ops if op not in inner and not op.is_constant):
            layer = _layer_ending_in(op, inner)
            drops_sentinels = op.prim in (ops.pool, ops.reduce) and op.operands[0] in self.sentinels
            if len(layer.ops) == 1 and not drops_sentinels and (view := _view_of(op)):
                self.views[op] = view
            elif layer.reads or is_float(op.dtype) or op.regions:
                self.all.append(layer)
        self.by_result = {layer.result: layer for layer in self.all}
        self.readers: dict[Value, list[tuple[Layer, Value]]] = {}  # Each root's readers, with the views that they read.
        for layer in self.all:
            for x in layer.reads:
                self.readers.setdefault(self.root(x)[0], []).append((layer, x))
        self.outputs = {self.root(x)[0] for x in graph.outputs.values()}

    def rewritten(self, graph: Graph, dividing: Set[Value]) -> "Layers":
        return Layers(replace(self._masks, graph=graph), self._samples, dividing)

    def root(self, x: Value) -> tuple[Value, float]:
        """Returns the input or the layer's result that `x` is a view of, and the factor on it."""
        factor = 1.0
        while x in self.views:
            x, own = self.views[x]
            factor *= own
        return x, factor

    def views_behind(self, x: Value) -> Iterator[Value]:
        while x in self.views:
            yield x
            x = self.views[x][0]

    @cached_property
    def delivered(self) -> set[Value]:
        """The roots whose elements are in an output."""
        found = set(self.outputs)
        for layer in reversed(self.all):
            if layer.result.prim is ops.concat and layer.result in found:
                found.update(self.root(x)[0] for x in layer.reads)
        return found

    @cached_property
    def roots(self) -> list[Value]:
        """The float tensors that can get a scale of their own."""
        values = (*self.graph.inputs.values(), *self.by_result)
        return [x for x in values if is_float(x.dtype) and (x in self.readers or x in self.outputs)]
