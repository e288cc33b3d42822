"""Judges an artifact's outputs against the expected ones. It shares no code with the converter's own verification."""

import numpy as np

RELATIVE = {"float16": 2e-2, "float32": 1e-3, "float64": 1e-6}  # The coarsest type comes first.


def allowed_error(expected, coarsest, in_half):
    """Near zero an error is relative to the lower quartile of the output's magnitudes, or in float16 to their peak."""
    sizes = np.where(np.isfinite(expected), np.abs(expected.astype(float)), 0)
    nonzero = sizes[sizes > 0] if sizes.any() else np.array([0.01])
    if in_half:
        return np.maximum(1e-2 * (sizes + nonzero.max()), np.finfo("float16").smallest_normal)
    typical = max(np.quantile(nonzero, 0.25, method="lower"), min(nonzero.max(), 1) / 100)
    return RELATIVE[coarsest] * (sizes + typical)


def difference(actual, expected, inputs, has_float64=True, in_half=False):
    """Describes the first output that differs, or returns None. Integers must be equal, and NaNs in the same places."""
    dtypes = {x.dtype.name for x in (*inputs.values(), *expected.values())}
    coarsest = next((name for name in RELATIVE if name in dtypes or (name == "float32" and not has_float64)), None)
    for name, want in expected.items():
        got = actual[name]
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{name} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        is_right = got == want
        if want.dtype.kind == "f":
            with np.errstate(invalid="ignore"):
                is_close = np.abs(got.astype(float) - want) <= allowed_error(want, coarsest, in_half)
            is_right = is_right | is_close | (np.isnan(got) & np.isnan(want))
        if not is_right.all():
            wrong = ~is_right
            return f"{name} has {wrong.sum()} wrong elements, such as {got[wrong].flat[0]} for {want[wrong].flat[0]}"
    return None
