"""Replaces a 16-bit lookup table with cubic pieces, since HVX looks up only small tables quickly."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from converters.ir import Array, Graph, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.interpreter import interpret
from converters.ir.rewrite import inline
from converters.ir.types import F64, I16, I32
from converters.passes import Declined, decline_unless
from converters.passes.quantized_lowering.integer_forms import table_of
from converters.targets.hexagon.vectors.arithmetic import short_product

_COUNT = 2**16
_EVERY = np.arange(-_COUNT // 2, _COUNT // 2, dtype=I16)
_PIECE_BITS = (12, 11, 10, 9, 8)  # The widths of piece that are tried. Narrower ones need longer tables.
_MOST_KINKS = 4
_MOST_ERROR = 0.45  # In steps, so that the rounded result is within one of the table's.
_FRACTION_BITS = 8
_FEWEST_LEVELS = 64  # With fewer, as in a test's 0 and 1, one step is no rounding error but another answer.


@dataclass(frozen=True)
class _Curve:
    """The results for every input, in steps. They are not rounded, and `low` and `high` don't limit them yet."""

    steps: Array
    low: int
    high: int

    def fit(self, start: int, end: int, bits: int, degree: int) -> tuple[Array, float]:
        """Returns a piece's coefficients, highest power first, and its largest error."""
        places = (np.arange(start, end) % 2**bits) / 2 ** (bits - 1) - 1
        wanted = np.clip(self.steps[start:end], self.low - 2 * _COUNT, self.high + 2 * _COUNT)
        is_inside = (wanted > self.low) & (wanted < self.high)
        if not is_inside.any():
            wanted = np.clip(wanted, self.low, self.high)
        counted = np.flatnonzero(is_inside | ~is_inside.any())
        counted = counted[np.unique(np.linspace(0, len(counted) - 1, 33).astype(int))]
        powers = np.vander(places[counted], degree + 1)
        factors = np.linalg.lstsq(powers, wanted[counted], rcond=1e-7)[0]
        got, wanted = (np.clip(x, self.low, self.high) for x in (np.polyval(factors, places), wanted))
        return factors, float(np.abs(got - wanted).max()) if np.abs(factors).sum() < 2**22 else np.inf

    def pieces(self, bits: int, degree: int) -> tuple[list[Array], list[int]] | None:
        """Returns each piece's coefficients, and the kinks at which a piece was cut in two."""
        found, kinks = list[Array](), list[int]()
        for start, end in pairwise(range(0, _COUNT + 1, 2**bits)):
            factors, error = self.fit(start, end, bits, degree)
            if error <= _MOST_ERROR:
                found.append(factors)
                continue
            bends = np.abs(np.diff(self.steps[start:end], 2))
            # A kink between two inputs bends the curve at both, and the second piece starts at the later one.
            kinks.append(kink := start + 1 + int(np.argmax(bends + np.pad(bends[:-1], (1, 0)))))
            halves = [self.fit(*ends, bits, degree) for ends in ((start, kink), (kink, end))]
            if len(kinks) > _MOST_KINKS or max(error for _, error in halves) > _MOST_ERROR:
                return None
            found += [factors for factors, _ in halves]
        return found, kinks


def _curve_of(op: Value) -> _Curve:
    (grid,), output, body = op.attrs["inputs"], op.attrs["output"], op.attrs["body"]
    reals = (_EVERY.astype(F64) - int(grid.zero)) * float(grid.scale)
    with building():
        x = parameter(TensorType(next(iter(body.inputs.values())).dtype, (_COUNT,)))
        whole = Graph({"x": x}, {"y": inline(body, [x])[0]})
    results = interpret(whole, {"x": reals.astype(x.dtype)})["y"]
    steps = results.astype(F64).reshape(-1) / float(output.scale) + int(output.zero)
    decline_unless(not np.isnan(steps).any(), "it is not defined for every input")
    return _Curve(np.nan_to_num(steps, posinf=2.0**40, neginf=-(2.0**40)), output.low, output.high)


def _evaluated(x: Value, pieces: list[Array], kinks: list[int], bits: int, output: ops.Quantization) -> Value:
    wide = x.astype(I32)
    numbers = (wide >> bits) + (_COUNT // 2 >> bits)
    for kink in kinks:
        numbers += (wide >= kink - _COUNT // 2).astype(I32)
    places = ((wide & (2**bits - 1)) - 2 ** (bits - 1)) << (16 - bits)
    table = np.array(pieces)
    table[:, -1] += 0.5
    total, *others = (
        ops.gather(constant(np.rint(column * 2**_FRACTION_BITS), I32), numbers, axis=0) for column in table.T
    )
    for factor in others:
        total = short_product(total, places) + factor
    return output.clamp(total >> _FRACTION_BITS).astype(output.dtype)


def by_polynomials(op: Value) -> Value:
    """Lowers a chain of unary ops on 16 bits, to within one step of its table. Raises Declined."""
    decline_unless(op.operands[0].dtype == I16, "its table is small")
    table, output = table_of(op).array, op.attrs["output"]
    decline_unless(len(np.unique(table)) >= _FEWEST_LEVELS, "its results are too few to interpolate")
    curve, degree = _curve_of(op), 3 if output.dtype == I16 else 2
    for bits in _PIECE_BITS:
        if found := curve.pieces(bits, degree):
            with building():
                every = _evaluated(constant(_EVERY), *found, bits, output)
            if np.abs(every.array.astype(I32) - table).max() <= 1:
                return _evaluated(op.operands[0], *found, bits, output)
    raise Declined("its lookup table is too rough to interpolate")
