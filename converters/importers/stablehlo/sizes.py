"""Keeps a module's arithmetic on open dimensions as formulas, and turns its shape assertions into constraints."""

from collections.abc import Sequence
from typing import Any

from converters.importers.operands import dims, floor_divide, floor_remainder, on_sizes
from converters.importers.stablehlo.ops.elementwise import compare
from converters.ir import Value, ops
from converters.ir.symbols import Dim, guard_at_least, guard_equal, guard_greater, guard_max, guard_min


def _toward_zero(a: Dim, b: Dim) -> Dim:
    if guard_greater(0, b):
        return -_toward_zero(a, -b)
    return floor_divide(a, b) if guard_at_least(a, 0) else -floor_divide(-a, b)


_ON_SIZES = {
    "divide": _toward_zero,
    "remainder": lambda a, b: a - _toward_zero(a, b) * b,
    "maximum": guard_max,
    "minimum": guard_min,
}


def _differ(a: Value, b: Value) -> Value:
    return compare(a, b, comparison_direction="NE")


class SizeArithmetic:
    """Folds a module's integer arithmetic on open dimensions.

    StableHLO divides toward zero, so JAX writes `//` and `%` as a division and a `select` that corrects it. The
    condition of that `select` depends on the sizes, and would not fold. It is recognised by building it again for the
    latest division: equal ops are shared, so a match gives the very same value.
    """

    def __init__(self) -> None:
        self._latest_division: tuple[Value, Value] | None = None

    def fold(self, name: str, operands: Sequence[Any]) -> Value | None:
        """Returns the op's result if it is a formula of open dimensions, and otherwise None."""
        if not all(isinstance(x, Value) for x in operands):
            return None
        if name == "select":
            return self._corrected_division(*operands)
        result = on_sizes(_ON_SIZES[name], *operands) if name in _ON_SIZES else None
        if result is not None and name in ("divide", "remainder"):
            self._latest_division = operands[0], operands[1]
        return result

    def _corrected_division(self, condition: Value, corrected: Value, plain: Value) -> Value | None:
        if self._latest_division is None or condition.is_constant or ops.known_sizes(plain) is None:
            return None
        a, b = self._latest_division
        quotient, rest = (on_sizes(_ON_SIZES[name], a, b) for name in ("divide", "remainder"))
        assert quotient is not None and rest is not None
        is_inexact = ~ops.equal(rest, 0)
        if plain is quotient and corrected is quotient - 1:
            is_floor = condition is _differ(ops.sign(a), ops.sign(b)) & is_inexact
            return on_sizes(floor_divide, a, b) if is_floor else None
        if plain is rest and corrected is rest + b and condition is _differ(rest < 0, b < 0) & is_inexact:
            return on_sizes(floor_remainder, a, b)
        return None


def assume(condition: Value) -> bool:
    """Records a comparison of sizes as a constraint. Returns False if it fails at the example sizes."""
    if condition.is_constant:
        return bool(condition.array.all())
    if condition.prim is ops.and_:
        return all(map(assume, condition.operands))
    guards = {ops.equal: guard_equal, ops.greater: guard_greater, ops.greater_equal: guard_at_least}
    for prim, guard in guards.items():
        if condition.prim is prim and condition.size == 1:
            return guard(*(dims(x, "condition")[0] for x in condition.operands))
    return all(dims(condition, "condition"))  # This refuses the node, and says what the condition depends on.
