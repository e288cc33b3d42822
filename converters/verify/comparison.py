"""Decides when two results count as the same.

The default tolerances have these reasons:

- float32: it is that of ONNX's own tests. Another order of summation stays far below it, and a swapped operator goes
  far above.
- float16: about 20 units in the last place, since ONNX Runtime computes most ops in float32, while artifacts round
  after each.
- bfloat16: about 3 units, since both sides compute in float32, and may round an output or a cast apart.
- float64: ONNX attributes are float32, and `erf` is a formula of that accuracy.
- Sums in float16: a result carries about ten units of the tensor's large values, however small it is itself.

In a quantized network, differences of one step cascade: ONNX Runtime's own integer kernels and its float simulation
agree to only about 38 dB on int8 ResNet-18. So the noise that `perturbation` measures widens the bounds.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from converters.engines.engine import HalfPrecision
from converters.ir import Array, DType
from converters.ir.types import BF16, F16, F32, F64, is_float
from converters.report import OutputError, Tolerance
from converters.verify.figures import largest, rms, snr_db
from converters.verify.output_layout import OutputLayout

_RELATIVE = {BF16: 2e-2, F16: 2e-2, F32: 1e-3, F64: 1e-6}  # Coarsest first.
_LEAST_MAGNITUDE = 0.01
_LEAST_SLICE = 4  # Elements. Fewer may all be small by chance.
_FLOAT_NOISE_FACTOR, _STEP_NOISE_FACTOR = 5, 3
_PLAIN = OutputLayout()


def default_tolerance(dtypes: Iterable[DType]) -> Tolerance:
    present = set(dtypes)
    for dtype, relative in _RELATIVE.items():
        if dtype in present:
            return Tolerance(relative=relative, reason=f"the default for models that compute in {dtype}")
    return Tolerance(relative=0, reason="integers and booleans must be equal")


def in_half_precision(usual: Tolerance, use: HalfPrecision | None) -> Tolerance:
    """Returns the tolerance for an engine that works in less precision than the artifact's types say."""
    if use == "arithmetic" and usual.relative:
        return Tolerance(
            relative=1e-2,
            near_zero="peak",
            absolute=float(np.finfo(F16).smallest_normal),  # Subnormal results may be flushed to zero.
            reason="the default for an artifact that computes in float16, sums included",
        )
    if use == "storage" and 0 < usual.relative < _RELATIVE[F16]:
        return Tolerance(relative=_RELATIVE[F16], reason="the default for float16, in which precision=fp16 stores")
    return usual


@dataclass(frozen=True)
class Leeway:
    """Describes how far rounding can move each element of an output on one sample, as `perturbation` measures it."""

    low: Array  # The least and the greatest value that it took.
    high: Array
    unstable: Array  # True where a sort order, or whether the value is NaN, depends on rounding.
    noise: Array  # The root mean square of its changes, and the largest.
    peak: Array


def _typical_magnitude(sizes: Array, tolerance: Tolerance) -> float:
    """Returns a typical non-zero magnitude. Unlike a maximum, the default quartile ignores masks of −1e38."""
    if not (sizes := sizes[sizes != 0]).size:
        return _LEAST_MAGNITUDE
    if tolerance.near_zero == "peak":
        return float(sizes.max())
    return max(float(np.quantile(sizes, 0.25, method="lower")), min(float(sizes.max()), 1) * _LEAST_MAGNITUDE)


def _small_magnitudes(sizes: Array, tolerance: Tolerance, layout: OutputLayout) -> Array:
    """Returns the magnitude that errors near zero are relative to: their part's, or their slice's if far smaller."""
    small = np.zeros_like(sizes)
    for part in layout.masks(sizes.shape):
        small[part] = _typical_magnitude(sizes[part], tolerance)
    for axis, length in enumerate(sizes.shape):
        if length > 1 and sizes.size >= length * _LEAST_SLICE:
            peaks = sizes.max(tuple(set(range(sizes.ndim)) - {axis}), keepdims=True)
            small = np.where(4 * peaks < small, np.minimum(small, np.maximum(peaks / 4, _LEAST_MAGNITUDE)), small)
    return small


def float_errors(expected: Array, tolerance: Tolerance, layout: OutputLayout = _PLAIN) -> Array:
    """Returns the plain tolerance of each element. It is 0 where the value is not finite."""
    if not is_float(expected.dtype) or not tolerance.relative:
        return np.zeros(expected.shape)
    is_finite = np.isfinite(expected)
    sizes = np.where(is_finite, np.abs(expected.astype(F64)), 0)
    allowed = tolerance.relative * (sizes + _small_magnitudes(sizes, tolerance, layout))
    allowed = np.maximum(allowed, tolerance.absolute)
    return np.where(is_finite, np.maximum(allowed, np.minimum(layout.absolute, tolerance.relative)), 0)


def allowed_errors(
    expected: Array, tolerance: Tolerance, layout: OutputLayout = _PLAIN, leeway: Leeway | None = None
) -> Array:
    allowed, steps = float_errors(expected, tolerance, layout), layout.steps
    if steps is not None and is_float(expected.dtype):  # On a grid, float error is that of the last multiplication.
        last_place = np.nan_to_num(np.abs(expected.astype(F64)), posinf=0) * np.finfo(expected.dtype).eps
        allowed = np.where(steps > 0, steps * 1.02 + last_place, allowed)
    elif steps is not None:
        allowed = allowed + steps
    allowed = np.array(allowed)
    if leeway and (is_float(expected.dtype) or (steps is not None and steps.any())):
        for part in layout.masks(expected.shape):
            if not (peaks := leeway.peak[part]).size:
                continue
            if steps is None:
                allowed[part] += _FLOAT_NOISE_FACTOR * np.maximum(peaks, np.quantile(peaks, 0.75))
            else:
                allowed[part] += _STEP_NOISE_FACTOR * peaks.max()
    return allowed


def compare(
    name: str,
    actual: Array,
    expected: Array,
    tolerance: Tolerance,
    layout: OutputLayout = _PLAIN,
    leeway: Leeway | None = None,
) -> OutputError:
    if actual.shape != expected.shape:
        size = max(expected.size, 1)
        return OutputError(
            name=name, passed=False, max_abs_error=None, error_ratio=None, mismatched=size, elements=size
        )
    got, want = actual.astype(F64), expected.astype(F64)
    with np.errstate(all="ignore"):
        same = (actual == expected) | (np.isnan(got) & np.isnan(want))
        errors = np.where(same, 0, got - want)
        ratios, overall = np.zeros(()), 0.0
        if not same.all():
            allowed = allowed_errors(expected, tolerance, layout, leeway)
            if leeway:
                same |= _at_a_boundary(got, want, float_errors(expected, tolerance, layout), leeway)
            ratios = np.where(same, 0, np.abs(errors) / allowed)
            if layout.steps is not None:
                overall = _overall_ratio(np.where(same, 0, errors), expected, tolerance, layout, leeway)
    mismatched = int(np.count_nonzero(~(ratios <= 1)))
    result = OutputError(
        name=name,
        passed=mismatched == 0 and overall <= 1,
        max_abs_error=largest(np.abs(errors)),
        error_ratio=largest(np.append(ratios, overall)),
        mismatched=mismatched,
        elements=expected.size,
        step=None if layout.steps is None else float(layout.steps.max(initial=0)),
    )
    if leeway and (is_float(expected.dtype) or result.step):
        result.noise_db = snr_db(want, leeway.noise)
    return result


def _at_a_boundary(got: Array, want: Array, slack: Array, leeway: Leeway) -> Array:
    """Marks the elements where both results are reachable by moving earlier floats within their tolerance."""
    low, high = leeway.low - slack, leeway.high + slack
    between = (np.minimum(got, want) >= low) & (np.maximum(got, want) <= high)
    return np.asarray(leeway.unstable | (between & (leeway.high - leeway.low > 2 * slack)))


def _overall_ratio(
    errors: Array, expected: Array, tolerance: Tolerance, layout: OutputLayout, leeway: Leeway | None
) -> float:
    """Measures the bias and the RMS of quantized errors, as a share of what is allowed.

    Rounding errs both ways and rarely. A wrong zero point or rounding mode is off by one step all the time.
    """
    assert layout.steps is not None
    ratios, floats = [0.0], float_errors(expected, tolerance, layout)
    for part in layout.masks(expected.shape):
        if not errors[part].any():
            continue
        # What an activation has cut off is the same either way, and would thin out a bias in the rest.
        counts = part & ((errors != 0) | (expected != expected[part].min()))
        own, step = errors[counts], rms(np.broadcast_to(layout.steps, expected.shape)[counts])
        noise = rms(floats[counts]) + (rms(leeway.noise[counts]) if leeway else 0)
        chance = 1 / np.sqrt(own.size)
        ratios.append(np.divide(abs(own.mean()), step * (0.3 + chance) + 2 * noise))
        ratios.append(np.divide(rms(own), step * (0.75 + chance) + 2 * noise))
    return float(np.max(ratios))
