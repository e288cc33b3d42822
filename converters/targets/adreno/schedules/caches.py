"""Schedules writing the KV cache, and attention over it.

A work-group takes one head of one token through the visible positions, some hundreds at a time. First each work item
scores keys. Then each *unit* accumulates one texel of the values for a slice of those keys. A unit keeps its own
running maximum, so the group only combines them at the end.
"""

from dataclasses import dataclass

from converters.ir import Value, ops
from converters.ir.types import F32, I32, ceil_divide
from converters.loops.buffers import Buffer
from converters.loops.elements import accumulate, start_total
from converters.loops.expressions import Apply, Element, Expression, Lane, Local, Number, apply
from converters.loops.index import ZERO, Index
from converters.loops.operations import Op
from converters.loops.statements import Axis
from converters.targets.adreno.kernel import KernelBuilder
from converters.targets.adreno.schedules.team import Team, whole_group
from converters.targets.adreno.storage import LANES

_ROUND_BITS = 9
_KEYS_AT_A_TIME = 1 << _ROUND_BITS
_LOWEST_SCORE = Number(-3e38, F32)  # Unlike −∞, this gives no NaN in a slice that has no key.


def write_cache(kernel: KernelBuilder, op: Value) -> None:
    """Writes new keys and values into the cache. The keys' rotary embedding is fused into this kernel."""
    (_, keys, values, position, count), context = op.operands, op.static_shape[0]
    tokens, heads, width = keys.static_shape
    with kernel.work_items(keys.static_shape) as (token, head, column):
        row, used = kernel.count(position, context, "position") + token, kernel.count(count, tokens, "used")
        with kernel.nest.within((row, range(context)), (used - token, range(1, tokens + 1))):
            for half, x in enumerate((values, keys)):
                place = [row, (head + half * heads) * width + column]
                kernel.finish_one(place, kernel.read(x, [token, head, column]))


def _texel(buffer: Buffer, first: Index) -> Element:
    return Element(buffer, first, F32, lanes=LANES)


def _exp_of_difference(a: Expression, b: Expression) -> Expression:
    return apply(Op.EXP, apply(Op.SUBTRACT, a, b))


@dataclass
class _Head:
    kernel: KernelBuilder
    op: Value
    team: Team
    slices: int

    def __post_init__(self) -> None:
        scratch, self.width = self.kernel.scratch, self.op.operands[0].static_shape[2]
        self.units = self.slices * self.width // LANES
        self.query, self.scores = scratch("query", F32, self.width), scratch("scores", F32, _KEYS_AT_A_TIME)
        self.peaks, self.weights = scratch("peaks", F32, self.units), scratch("weights", F32, self.units)
        self.mixes = scratch("mixes", F32, self.units * LANES)
        self.bias, self.sinks = ops.bias_and_sinks(self.op.operands[4:])

    def _cached(self, position: Index, is_key: bool, column: Index) -> Local:
        (queries, cache, *_), shared = self.op.operands, ops.shared_heads(self.op)
        head = self.team.row[1] // (queries.static_shape[1] // shared) + is_key * shared
        first = position * cache.static_shape[1] + head * self.width + column
        return self.kernel.load(Element(self.kernel.buffers[cache], first, F32), F32)

    def start(self) -> None:
        nest, scale = self.kernel.nest, Number(self.op.attrs["scale"], F32)
        with self.team.share(Axis.PARALLEL, self.width, "column") as column:
            element = self.kernel.read(self.op.operands[0], [*self.team.row, column])
            nest.assign(nest.element(self.query, column, written=True), apply(Op.MULTIPLY, element, scale))
        with self.team.share(Axis.PARALLEL, self.units, "unit") as unit:
            self._keep(unit, _LOWEST_SCORE, Number(0, F32), Number(0, F32, LANES))

    def _keep(self, unit: Index, peak: Expression, weight: Expression, mix: Expression) -> None:
        nest = self.kernel.nest
        nest.assign(nest.element(self.peaks, unit, written=True), peak)
        nest.assign(nest.element(self.weights, unit, written=True), weight)
        nest.assign(nest.touch(_texel(self.mixes, unit * LANES), written=True), mix)

    def score(self, first: Index, count: Local, own: Index) -> None:
        """Scores `count` keys from `first` on, for the query at the position `own`."""
        nest, team = self.kernel.nest, self.team
        with nest.loop(Axis.PARALLEL, _KEYS_AT_A_TIME, "key", team.member, count, team.size) as key:
            total = start_total(nest, "sum", F32)
            with nest.loop(Axis.REDUCTION, self.width // LANES, "k") as texel:
                factors = nest.touch(_texel(self.query, texel * LANES)), self._cached(first + key, True, texel * LANES)
                nest.assign(total, Apply(Op.ADD_DOT, (total, *factors), F32))
            if softcap := self.op.attrs["softcap"]:
                cap = Number(softcap, F32)
                nest.assign(total, apply(Op.MULTIPLY, apply(Op.TANH, apply(Op.DIVIDE, total, cap)), cap))
            if self.bias is not None:
                last = self.bias.static_shape[1] - 1
                column = apply(Op.MAXIMUM, first + key - own + (self.op.operands[1].static_shape[0] - 1), ZERO)
                place = [team.row[1], nest.index(apply(Op.MINIMUM, column, ZERO + last), last + 1, "distance")]
                accumulate(nest, total, "sum", self.kernel.read(self.bias, place))
            nest.assign(nest.element(self.scores, key, written=True), total)

    def mix(self, first: Index, count: Local) -> None:
        nest = self.kernel.nest
        with self.team.share(Axis.PARALLEL, self.units, "unit") as unit:
            own, texel = divmod(unit, self.width // LANES)
            before = nest.define(nest.element(self.peaks, unit), "before")
            peak = nest.define(before, "peak", mutable=True)
            with nest.loop(Axis.REDUCTION, _KEYS_AT_A_TIME, "key", own, count, ZERO + self.slices) as key:
                accumulate(nest, peak, "max", nest.element(self.scores, key))
            kept = nest.define(_exp_of_difference(before, peak), "kept")
            total = nest.define(apply(Op.MULTIPLY, nest.element(self.weights, unit), kept), "total", mutable=True)
            mix = nest.define(apply(Op.MULTIPLY, _texel(self.mixes, unit * LANES), kept), "mix", mutable=True)
            with nest.loop(Axis.REDUCTION, _KEYS_AT_A_TIME, "key", own, count, ZERO + self.slices) as key:
                weight = nest.define(_exp_of_difference(nest.element(self.scores, key), peak), "weight")
                accumulate(nest, total, "sum", weight)
                nest.assign(mix, apply(Op.MULTIPLY_ADD, weight, self._cached(first + key, False, texel * LANES), mix))
            self._keep(unit, peak, total, mix)

    def finish(self) -> None:
        nest, texels, (token, head) = self.kernel.nest, self.width // LANES, self.team.row
        with self.team.share(Axis.PARALLEL, texels, "column") as texel:
            sink = _LOWEST_SCORE if self.sinks is None else self.kernel.read(self.sinks, [head])
            peak = nest.define(sink, "peak", mutable=True)
            with nest.loop(Axis.REDUCTION, self.slices, "slice") as own:
                accumulate(nest, peak, "max", nest.element(self.peaks, own * texels + texel))
            total, mix = start_total(nest, "sum", F32), start_total(nest, "sum", F32, LANES)
            with nest.loop(Axis.REDUCTION, self.slices, "slice") as own:
                unit = own * texels + texel
                kept = nest.define(_exp_of_difference(nest.element(self.peaks, unit), peak), "kept")
                accumulate(nest, total, "sum", apply(Op.MULTIPLY, nest.element(self.weights, unit), kept))
                nest.assign(mix, apply(Op.MULTIPLY_ADD, kept, _texel(self.mixes, unit * LANES), mix))
            if self.sinks is not None:
                accumulate(nest, total, "sum", _exp_of_difference(sink, peak))
            first = [token, head * self.width + texel * LANES]
            self.kernel.finish(first, lambda lane, _: apply(Op.DIVIDE, Lane(mix, lane, F32), total))


def attention(kernel: KernelBuilder, op: Value) -> None:
    """Attends over the cache. The queries' rotary embedding is fused into this kernel."""
    (queries, cache, position, count, *_), nest = op.operands, kernel.nest
    (tokens, heads, width), context, window = queries.static_shape, cache.static_shape[0], op.attrs["reach"]
    slices = max(kernel.device.wave_size * LANES // width, 1)
    with whole_group(kernel, (tokens, heads), kernel.device.wave_size) as team:
        token, head = team.row[0], _Head(kernel, op, team, slices)
        past = kernel.count(position, context, "position")
        own = past + token if op.attrs["is_causal"] else token
        seen = apply(Op.MINIMUM, own + 1 if op.attrs["is_causal"] else past, ZERO + context)
        is_used = apply(Op.GREATER, kernel.count(count, tokens, "used"), token)
        end = nest.index(apply(Op.SELECT, is_used, seen, Number(0, I32)), context + 1, "end")
        start = nest.index(apply(Op.MAXIMUM, end - window, ZERO), context + 1, "start")
        head.start()
        team.wait()
        # PoCL 3.1 miscompiles a loop with barriers if its condition calls a built-in.
        rounds = nest.define(apply(Op.SHIFT_RIGHT, end - start + (_KEYS_AT_A_TIME - 1), ZERO + _ROUND_BITS), "rounds")
        with nest.loop(
            Axis.SEQUENTIAL, ceil_divide(min(window, context), _KEYS_AT_A_TIME), "round", stop=rounds
        ) as number:
            first = start + number * _KEYS_AT_A_TIME
            keys = nest.define(apply(Op.MINIMUM, end - first, ZERO + _KEYS_AT_A_TIME), "keys")
            head.score(first, keys, own)
            team.wait()
            head.mix(first, keys)
            team.wait()
        head.finish()
