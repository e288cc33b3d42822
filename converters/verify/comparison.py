"""When two results count as the same. docs/verification.md gives the reasons for the numbers."""

from collections.abc import Iterable

import numpy as np

from converters.ir import Array, DType
from converters.ir.types import F16, F32, F64, is_float
from converters.report import OutputError, Tolerance

_RELATIVE = {F16: 2e-2, F32: 1e-3, F64: 1e-6}  # Coarsest first.


def default_tolerance(dtypes: Iterable[DType]) -> Tolerance:
    present = set(dtypes)
    for dtype, relative in _RELATIVE.items():
        if dtype in present:
            return Tolerance(relative=relative, reason=f"the default for models that compute in {dtype}")
    return Tolerance(relative=0, reason="integers and booleans must be equal")


def _small_magnitude(expected: Array) -> float:
    """What an error near zero is measured against. Unlike a maximum, a quartile ignores masks of −1e38."""
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    if sizes.size == 0:
        return 0.01
    return max(float(np.quantile(sizes, 0.25, method="lower")), min(float(sizes.max()), 1) / 100)


def compare(name: str, actual: Array, expected: Array, relative: float) -> OutputError:
    if actual.shape != expected.shape:
        size = max(expected.size, 1)
        return OutputError(
            name=name, passed=False, max_abs_error=None, error_ratio=None, mismatched=size, elements=size
        )
    got, want = actual.astype(F64).reshape(-1), expected.astype(F64).reshape(-1)
    same = (actual == expected).reshape(-1) | (np.isnan(got) & np.isnan(want))
    with np.errstate(all="ignore"):
        errors = np.where(same, 0, np.abs(got - want))
        allowed = relative * (np.abs(want) + _small_magnitude(want)) if is_float(expected.dtype) else 0
        ratios = np.where(same, 0, errors / allowed)
    mismatched = int(np.count_nonzero(~(ratios <= 1)))
    return OutputError(
        name=name,
        passed=mismatched == 0,
        max_abs_error=_largest(errors),
        error_ratio=_largest(ratios),
        mismatched=mismatched,
        elements=expected.size,
    )


def _largest(values: Array) -> float | None:
    return float(values.max(initial=0)) if np.isfinite(values).all() else None


def why_uninformative(expected: Array) -> str | None:
    """Agreement on such an output shows little or nothing."""
    if is_float(expected.dtype) and expected.size:
        if np.isnan(expected).all():
            return "NaN"
        if np.isfinite(expected).mean() < 0.5 and np.isnan(expected).any():
            return "mostly NaN"
        if not np.isfinite(expected).any():
            return "infinite"
    if expected.size > 1 and (expected == expected.flat[0]).all():
        return f"constant ({expected.flat[0]})"
    return None
