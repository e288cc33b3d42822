"""Measures how far a correct conversion may be from its reference on one sample, beyond the plain tolerance.

That depends on the model, so it is measured: the imported graph is interpreted again and again, disturbed in one of
two ways. A noisy run rounds a little differently at every op. A shifted run moves the float before each boundary
(a cast, a threshold, an order) by its tolerance. That only sizes the allowance: expected values are the reference's.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from converters.ir import Array, Graph, Trait, Value, ops
from converters.ir.graph import in_order
from converters.ir.interpreter import Evaluate, evaluate, interpret
from converters.ir.types import F16, F32, F64, highest, is_float, is_integer, lowest
from converters.passes.grid_samples import expand_grid_samples
from converters.passes.quantized_lowering.sink import keeps_values
from converters.report import Tolerance
from converters.verify.comparison import Leeway, default_tolerance, float_errors
from converters.verify.coverage import EndlessLoop, LoopBudget
from converters.verify.output_layout import after_quantization, saturation_error

_DITHER = 1 / 8  # In steps. It flips about one quantization in sixteen.
_TIE = 1 / 128  # In steps. Integer arithmetic may settle what is this near to a tie either way.
_HALF_UNIT = 2.0**-10
_UNITS = {F16: _HALF_UNIT, F32: 2.0**-20, F64: 2.0**-48}  # Relative error of one op. OpenCL allows up to 16 ulp.
# Shares of the tolerance. Smaller shifts cross one boundary without crossing its neighbours.
_SHIFTS = (1, 1 / 16, 1 / 256)

_ROUNDINGS = (ops.floor, ops.ceil, ops.round_even)
_THRESHOLDS = (ops.greater, ops.greater_equal)
_ORDERS = (ops.argmax, ops.argsort, ops.top_in_total_order)
_EXACT = (*_ROUNDINGS, ops.negate, ops.abs_, ops.maximum, ops.minimum, ops.clamp, ops.select, ops.convert, ops.bitcast)
_ROUNDED_ONCE = (ops.add, ops.subtract, ops.multiply, ops.divide, ops.reciprocal, ops.remainder, ops.sqrt)
_KEEP_WHOLE = (ops.add, ops.subtract, ops.multiply, ops.reduce, ops.cumulative, *_EXACT)
_SMALL_WHOLE = 1 << 16  # Far enough below 2^24 that no partial sum of such numbers is rounded in float32.
_SMALL_WHOLE_HALF = 1 << 8  # Likewise below 2^11.


def _is_boundary(op: Value) -> bool:
    if op.prim is ops.convert:
        return is_float(op.operands[0].dtype) and is_integer(op.dtype)
    return op.prim in (*_ROUNDINGS, *_THRESHOLDS, *_ORDERS)


def _rounds(op: Value) -> bool:
    return is_float(op.dtype) and bool(op.operands) and not (keeps_values(op) or op.prim in _EXACT)


def _is_layer(op: Value) -> bool:
    """True for the ops that make up a layer of an integer model."""
    return op.prim is ops.rescale or ops.is_integer_product(op)


class _Sensitivity:
    """Finds the values on which all correct implementations agree."""

    def __init__(self, graph: Graph, in_half: bool) -> None:
        self.exact: set[Value] = set()  # Nothing was rounded on the way.
        self.determined: set[Value] = set()  # The exact values, and what IEEE 754 determines from them.
        for x in (*graph.inputs.values(), *graph.all_ops):
            if (in_half and is_float(x.dtype)) or x.regions or ops.rounds_to_grid(x):
                continue
            if not _rounds(x) and self.determined.issuperset(x.operands):
                self.determined.add(x)
                if self.exact.issuperset(x.operands):
                    self.exact.add(x)
            elif self._is_rounded_once(x) and self.exact.issuperset(x.operands):
                self.determined.add(x)

        self.whole: set[Value] = set()  # Floats that are counts, such as a voice's durations once they are rounded.
        for x in graph.all_ops:
            if x.dtype in (F32, F64) and not x.regions and self._is_whole(x):
                self.whole.add(x)

    def _is_whole(self, op: Value) -> bool:
        if op.is_constant:
            return op.size == 1 and float(op.array.item()).is_integer()
        keeps = (op.prim in _KEEP_WHOLE and op.prim is not ops.bitcast) or Trait.MOVEMENT in op.prim.traits
        return op.prim in _ROUNDINGS or (keeps and all(x in self.whole or not is_float(x.dtype) for x in op.operands))

    @staticmethod
    def _is_rounded_once(op: Value) -> bool:
        if op.prim is ops.power:  # An integer power must be exact, since it is truncated afterwards.
            base = op.operands[0]
            return base.prim is ops.convert and is_integer(base.operands[0].dtype)
        return op.prim in _ROUNDED_ONCE and op.dtype != F16


class _Tally:
    """Accumulates the spread of one output over the perturbed runs."""

    def __init__(self, plain: Array, follows_an_order: bool, slack: Array) -> None:
        self._plain, self._follows_an_order, self._slack = plain.astype(F64), follows_an_order, slack
        self._low = self._high = self._plain
        self._unstable = np.zeros(plain.shape, bool)
        self._squares = self._peak = np.zeros(plain.shape)
        self._noisy_runs = 0

    def add(self, result: Array, is_noisy: bool) -> None:
        result = result.astype(F64)
        change = np.nan_to_num(np.abs(result - self._plain), posinf=0)
        self._low, self._high = np.fmin(self._low, result), np.fmax(self._high, result)
        self._unstable = self._unstable | (np.isnan(result) != np.isnan(self._plain))
        if is_noisy:
            self._squares, self._peak = self._squares + change**2, np.maximum(self._peak, change)
            self._noisy_runs += 1
        elif self._follows_an_order:  # Elements that nearly tie may come in any order.
            self._unstable = self._unstable | (change > self._slack)

    def leeway(self) -> Leeway:
        noise = np.sqrt(self._squares / max(self._noisy_runs, 1))
        return Leeway(*map(np.asarray, (self._low, self._high, self._unstable, noise, self._peak)))


class Perturbation:
    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, Array],
        tolerance: Tolerance,
        in_half: bool,
        float_noise: bool,
        curve_error: Callable[[Value], float] | None = None,
    ) -> None:
        """Prepares perturbed runs. `in_half` says that the engine rounds every float to float16.

        Without `float_noise`, only quantization adds noise.
        """
        graph = expand_grid_samples(graph)  # Its coordinates are rounded on the way, and meet boundaries.
        self._graph, self._inputs, self._tolerance = graph, inputs, tolerance
        self._in_half, self._float_noise, self._curve_error = in_half, float_noise, curve_error
        # A float64 op runs in float32 on most targets, and the tolerance then says so.
        self._finest_unit = _UNITS[F64 if tolerance.relative <= default_tolerance([F64]).relative else F32]
        self._random = np.random.default_rng(0)
        self._sensitivity, self._quantized = _Sensitivity(graph, in_half), after_quantization(graph)
        self._boundaries = {op for op in graph.all_ops if _is_boundary(op) and self._may_flip(op)}
        self._ties = any(op.prim is ops.quantize for op in graph.all_ops)
        self._inner_grids = self._find_inner_grids()
        self._outermost = set(graph.ops)
        self._before: dict[Value, Array] = {}  # The float before each outermost boundary, and how far noise moved it.
        self._drift: dict[Value, Array] = {}
        self._unquantized: dict[Value, Array] = {}  # The float before each of the other quantizations.

    @property
    def has_boundaries(self) -> bool:
        return bool(self._boundaries)

    def _may_flip(self, op: Value) -> bool:
        varying = [x for x in op.operands if x not in self._sensitivity.determined]
        if self._sensitivity.whole.issuperset(varying) and not (self._quantized or self._in_half):
            return False
        return any(is_float(x.dtype) or x in self._quantized for x in varying)

    def _find_inner_grids(self) -> set[Value]:
        """Returns the quantize ops that feed further arithmetic. Those of inputs round alike on both sides."""
        graph = self._graph
        computing = (op for op in graph.ops if op.regions or _rounds(op) or _is_boundary(op) or _is_layer(op))
        feeding = set(in_order(x for op in computing if op.prim is not ops.dequantize for x in op.operands))
        feeding |= set(graph.all_ops) - set(graph.ops)
        return {op for op in feeding if op.prim is ops.quantize and op.operands[0] not in self._sensitivity.exact}

    def leeways(self, rounds: int) -> Iterator[tuple[dict[str, Leeway], bool]]:
        """Yields ever wider leeways, each with whether its runs were shifted. Callers stop at the first that fits."""
        plain = self._run(self._plain)
        if plain is None:
            return
        after_order = self._after_order()
        tallies = {
            name: _Tally(x, self._graph.outputs[name] in after_order, float_errors(x, self._tolerance))
            for name, x in plain.items()
        }
        for number in range(rounds):
            shift = _SHIFTS[number % len(_SHIFTS)]
            steps: list[tuple[list[Evaluate], bool]] = [([self._noisy, self._noisy], False)]
            if self._boundaries or self._ties:
                steps.append(([partial(self._shifted, shift=x, seed=number) for x in (shift, -shift)], True))
            for runs, is_shifted in steps:
                for results in filter(None, map(self._run, runs)):
                    with np.errstate(all="ignore"):
                        for name, tally in tallies.items():
                            tally.add(results[name], is_noisy=not is_shifted)
                yield {name: tally.leeway() for name, tally in tallies.items()}, is_shifted

    def _after_order(self) -> set[Value]:
        found: set[Value] = set()
        for op in self._graph.ops:
            own = (op, *(x for region in op.regions for x in region.all_ops))
            if any(x.prim in _ORDERS and x in self._boundaries for x in own) or not found.isdisjoint(op.operands):
                found.add(op)
        return found

    def _run(self, how: Evaluate) -> dict[str, Array] | None:
        with suppress(EndlessLoop), np.errstate(all="ignore"):
            return interpret(self._graph, self._inputs, how, LoopBudget(self._graph).spend)
        return None

    @staticmethod
    def _distance(op: Value, operands: list[Array]) -> Array:
        """Returns the float whose crossing of a boundary changes the op's result."""
        first = operands[0].astype(F64)
        return np.asarray(first - operands[1] if op.prim in _THRESHOLDS else first)

    def _plain(self, op: Value, operands: list[Array]) -> Array:
        if op in self._boundaries and op in self._outermost:
            self._before[op] = self._distance(op, operands)
        elif op.prim is ops.quantize and op not in self._inner_grids:
            self._unquantized[op] = operands[0]
        return evaluate(op, operands)

    def _jitter(self, shape: tuple[int, ...]) -> Array:
        return np.asarray(self._random.random(shape, np.float32) * 2 - 1)

    def _noisy(self, op: Value, operands: list[Array]) -> Array:
        if op in self._before:
            drift = np.nan_to_num(np.abs(self._distance(op, operands) - self._before[op]), posinf=0)
            self._drift[op] = np.maximum(drift, self._drift.get(op, 0))
        if op in self._inner_grids:
            x, scale, zero = operands
            dither = max(_DITHER, self._curve_error(op) if self._curve_error else 0)
            return evaluate(op, [(x + dither * self._jitter(op.static_shape) * scale).astype(x.dtype), scale, zero])
        if op.prim is ops.matmul and self._curve_error and (share := self._curve_error(op)):
            operands = [operands[0], np.minimum(operands[1], operands[1].max(initial=0) * (1 - share))]
        if op.prim is ops.rescale and op.attrs["nearly"]:
            return self._with_flips(evaluate(op, operands))
        if (plain := self._unquantized.get(op)) is not None:  # A tie that flips is a boundary, and no noise.
            x, scale, zero = operands
            return evaluate(op, [np.where(np.abs(x - plain) < _TIE * scale, plain, x), scale, zero])
        if not self._float_noise or not _rounds(op) or op in self._sensitivity.determined or op.prim is ops.dequantize:
            return evaluate(op, operands)

        unit = _HALF_UNIT if self._in_half else max(_UNITS[op.dtype], self._finest_unit)
        # Errors of a sum have the size of its terms, whatever its order. So has a product that is fused into it.
        is_sum = Trait.ELEMENTWISE not in op.prim.traits
        term_unit = unit / 2 if self._in_half else min(unit, _UNITS[F32])
        terms = list(operands)
        for number, (value, x) in enumerate(zip(op.operands, operands, strict=True)):
            is_term = number == 0 if is_sum else value not in self._sensitivity.exact
            if is_term and is_float(x.dtype):
                moved = x + x * (term_unit * self._jitter(x.shape).astype(np.result_type(x, F32)))
                terms[number] = np.where(np.isinf(x), x, moved).astype(x.dtype)  # A mask of -inf must not become NaN.
        result = evaluate(op, terms)
        wide = result.astype(np.result_type(result, F32))
        absolute = max(
            saturation_error(op), self._curve_error(op) if self._curve_error and op.prim is not ops.matmul else 0
        )
        error = np.where(np.abs(wide) < 1, absolute, 0) if absolute else 0
        noisy = wide + (unit * np.abs(wide) + error) * self._jitter(result.shape)
        noisy = np.where(np.isfinite(wide), noisy, wide).astype(op.dtype)
        small = _SMALL_WHOLE_HALF if self._in_half else _SMALL_WHOLE
        if op not in self._sensitivity.whole or (is_sum and (np.abs(operands[0]) > small).any()):
            return noisy
        exact = evaluate(op, operands)
        return np.where(np.abs(exact) > small, noisy, exact)

    def _with_flips(self, stored: Array) -> Array:
        """Moves as many integers by one step as the dither would."""
        flips = np.trunc(self._jitter(stored.shape) / (1 - _DITHER / 2))
        return np.asarray(np.clip(stored + flips, lowest(stored.dtype), highest(stored.dtype)), stored.dtype)

    def _shifted(self, op: Value, operands: list[Array], shift: float, seed: int) -> Array:
        if op.prim is ops.quantize:
            x, scale, zero = operands
            return evaluate(op, [(x + np.sign(shift) * _TIE * scale).astype(x.dtype), scale, zero])
        if op not in self._boundaries:
            return evaluate(op, operands)
        x = np.broadcast_to(operands[0], op.static_shape) if op.prim in _THRESHOLDS else operands[0]
        margin = float_errors(x, self._tolerance)
        if (drift := self._drift.get(op)) is not None and drift.size:
            margin = margin + 3 * np.maximum(drift, np.quantile(drift, 0.99))
        if op.prim in _ORDERS:  # The opposite shift gets the same numbers, so one of the two swaps any near tie.
            margin = margin * np.random.default_rng(seed).uniform(-1, 1, x.shape)
        elif op.operands[0] not in self._quantized:
            margin = np.where(x == 0, 0, margin)  # A zero that a Relu or a mask made is exact.
        moved = x + shift * margin
        if op.prim is ops.top_in_total_order:
            moved = moved.astype(x.dtype)
        return evaluate(op, [np.asarray(moved), *operands[1:]])
