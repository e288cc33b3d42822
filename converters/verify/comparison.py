"""When two results count as the same. docs/verification.md gives the reasons for the numbers."""

from collections.abc import Iterable

import numpy as np

from converters.engines.engine import HalfPrecision
from converters.ir import Array, DType
from converters.ir.types import BF16, F16, F32, F64, is_float
from converters.report import OutputError, Tolerance

_RELATIVE = {BF16: 2e-2, F16: 2e-2, F32: 1e-3, F64: 1e-6}  # Coarsest first.


def default_tolerance(dtypes: Iterable[DType]) -> Tolerance:
    present = set(dtypes)
    for dtype, relative in _RELATIVE.items():
        if dtype in present:
            return Tolerance(relative=relative, reason=f"the default for models that compute in {dtype}")
    return Tolerance(relative=0, reason="integers and booleans must be equal")


def in_half_precision(usual: Tolerance, use: HalfPrecision | None) -> Tolerance:
    """For an engine that works in less precision than the artifact's types say."""
    if use == "arithmetic" and usual.relative:
        return Tolerance(
            relative=1e-2, near_zero="peak", reason="the HTP computes float models in float16, sums included"
        )
    if use == "storage" and 0 < usual.relative < _RELATIVE[F16]:
        return Tolerance(relative=_RELATIVE[F16], reason="the default for float16, in which precision=fp16 stores")
    return usual


def _small_magnitude(expected: Array, tolerance: Tolerance) -> float:
    """What an error near zero is measured against. Unlike a maximum, a quartile ignores masks of −1e38."""
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    if sizes.size == 0:
        return 0.01
    if tolerance.near_zero == "peak":
        return float(sizes.max())
    return max(float(np.quantile(sizes, 0.25, method="lower")), min(float(sizes.max()), 1) / 100)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if values.size else 0.0


def snr_db(signal: Array, errors: Array) -> float | None:
    with np.errstate(all="ignore"):
        ratio = 20 * np.log10(np.divide(_rms(signal[np.isfinite(signal)]), _rms(errors)))
    return round(float(ratio), 2) if np.isfinite(ratio) else None


def allowed_errors(
    expected: Array, tolerance: Tolerance, step: float | None = None, noise: Array | None = None
) -> Array:
    want = np.abs(expected.astype(F64))
    allowed = np.zeros_like(want)
    with np.errstate(all="ignore"):
        if step and is_float(expected.dtype):  # On a grid, float error is only that of the last multiplication.
            allowed = step * 1.02 + want * np.finfo(expected.dtype).eps
        elif is_float(expected.dtype):
            allowed = tolerance.relative * (want + _small_magnitude(want.reshape(-1), tolerance))
        elif step:
            allowed = allowed + step
    return np.asarray(allowed + (0 if noise is None else 3 * np.abs(noise).max(initial=0)))


def compare(
    name: str,
    actual: Array,
    expected: Array,
    tolerance: Tolerance,
    step: float | None = None,
    noise: Array | None = None,
) -> OutputError:
    """An output that depends on quantization has a `step`, and may have samples of its rounding `noise`."""
    if actual.shape != expected.shape:
        size = max(expected.size, 1)
        return OutputError(
            name=name, passed=False, max_abs_error=None, error_ratio=None, mismatched=size, elements=size
        )
    got, want = actual.astype(F64).reshape(-1), expected.astype(F64).reshape(-1)
    same = (actual == expected).reshape(-1) | (np.isnan(got) & np.isnan(want))
    with np.errstate(all="ignore"):
        errors = np.where(same, 0, got - want)
        allowed, overall = allowed_errors(expected, tolerance, step, noise).reshape(-1), 0.0
        if step is not None:
            floats = allowed_errors(expected, tolerance)
            overall = _overall_ratio(
                errors, step, (0 if noise is None else _rms(noise)) + _rms(floats[np.isfinite(floats)])
            )
        ratios = np.where(same, 0, np.abs(errors) / allowed)
    mismatched = int(np.count_nonzero(~(ratios <= 1)))
    result = OutputError(
        name=name,
        passed=mismatched == 0 and overall <= 1,
        max_abs_error=largest(np.abs(errors)),
        error_ratio=largest(np.append(ratios, overall)),
        mismatched=mismatched,
        elements=expected.size,
        step=step,
    )
    if step is not None:
        result.snr_db, result.noise_db = snr_db(want, errors), None if noise is None else snr_db(want, noise)
    return result


def _overall_ratio(errors: Array, step: float, noise: float) -> float:
    """Rounding goes both ways and is mostly right. A wrong zero point or rounding mode is off by one all the time."""
    if not errors.any():
        return 0.0
    chance = 1 / np.sqrt(errors.size)
    bias = np.divide(abs(errors.mean()), step * (0.3 + chance) + 2 * noise)
    return float(np.max([bias, np.divide(_rms(errors), step * (0.75 + chance) + 2 * noise)]))


def largest(values: Array) -> float | None:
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
