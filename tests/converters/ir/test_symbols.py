import itertools
import operator
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from converters.ir import TensorType, parameter
from converters.ir.symbols import NeedsStaticShape, Symbols, guard_greater, guard_max, guard_min, size_at
from converters.ir.types import F32

OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, guard_min, guard_max]
formulas = st.recursive(
    st.one_of(st.sampled_from("ab"), st.integers(-4, 9)),
    lambda x: st.tuples(st.sampled_from(OPERATORS), x, x),
    max_leaves=6,
)
EVERYWHERE = [dict(zip("ab", pair, strict=True)) for pair in itertools.product(range(1, 14), repeat=2)]


def evaluate(formula, sizes):
    if isinstance(formula, tuple):
        return formula[0](evaluate(formula[1], sizes), evaluate(formula[2], sizes))
    return sizes.get(formula, formula)


@settings(max_examples=600)
@given(formulas, st.sampled_from(EVERYWHERE))
def test_a_formula_is_right_wherever_its_constraints_hold(formula, examples):
    symbols = Symbols()
    try:
        result = evaluate(formula, {name: symbols.size(name, example) for name, example in examples.items()})
    except ZeroDivisionError:
        return
    assert symbols.allow(examples)
    for sizes in filter(symbols.allow, EVERYWHERE):
        with suppress(ZeroDivisionError):
            assert size_at(result, sizes) == evaluate(formula, sizes)


bounds = st.one_of(st.none(), st.integers(-8, 8))


@settings(max_examples=300)
@given(st.integers(1, 12), bounds, bounds, st.sampled_from([-3, -1, 1, 2]))
def test_slices_of_an_open_dimension(example, start, stop, step):
    symbols = Symbols()
    sliced = parameter(TensorType(F32, (symbols.size("a", example),)))[start:stop:step]
    for sizes in filter(symbols.allow, EVERYWHERE):
        assert size_at(sliced.shape[0], sizes) == len(range(sizes["a"])[start:stop:step])


def test_what_can_be_proved_assumes_nothing():
    symbols = Symbols()
    a, b = symbols.size("a", 2), symbols.size("b", 64)
    assert (a * b * 384 // (a * 12), (a * b + a) // (b + 1), (2 * b + 3) // 2) == (32 * b, a, b + 1)
    assert a * b >= b > 0 and min(b, 2**63 - 1) == b
    assert symbols.constraints == []
    assert guard_min(b, 512) == b and guard_greater(a + b, 5)
    assert list(map(str, symbols.constraints)) == ["b <= 512", "a + b >= 6"]


@pytest.mark.parametrize(
    "ask", [lambda n: n > 5, lambda n: n <= 5, lambda n: min(n, 512), lambda n: bool(n - 1), range, float]
)
def test_what_depends_on_the_size_is_refused_and_assumes_nothing(ask):
    symbols = Symbols()
    with pytest.raises(NeedsStaticShape):
        ask(symbols.size("tokens", 64))
    assert symbols.constraints == []
