"""Fits the arrays that users bring to a model's inputs."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.ir import Array, DType, TensorType
from converters.ir.symbols import Size
from converters.ir.types import as_bfloat16, converted, is_float
from converters.options import suggestion

_RAW_DATA = (
    "Raw pixels or audio samples are seldom what a float input expects. Scale and normalize them as in training, "
    'or have the option "preprocess" do it. If the model does take them as they are, cast them yourself.'
)


class Wanted(NamedTuple):
    """An input's type as the manifest states it, with the text of each open dimension."""

    dtype: DType
    shape: Sequence[int | str]


def _fits(shape: Sequence[int], wanted: Sequence[object]) -> bool:
    """True if the shape matches. An open dimension takes any size, and the artifact checks how they relate."""
    return len(shape) == len(wanted) and all(
        isinstance(x, Size | str) or n == x for n, x in zip(shape, wanted, strict=True)
    )


def layout_hint(shape: Sequence[int], wanted: Sequence[object]) -> str | None:
    """Names an image's layout, if that is all that keeps it from fitting."""
    if len(shape) < 3 or len(wanted) < 3 or _fits(shape[-3:], wanted[-3:]):
        return None
    if shape[-1] in (1, 3, 4) and _fits((shape[-1], *shape[-3:-1]), wanted[-3:]):
        return (
            "The array has its channels last, and the model takes them first. Move them with "
            'numpy.moveaxis(array, -1, -3), or send the pixels as bytes with the option "preprocess".'
        )
    if shape[-3] in (1, 3, 4) and _fits((*shape[-2:], shape[-3]), wanted[-3:]):
        return "The array has its channels first, and the input takes them last: use numpy.moveaxis(array, -3, -1)."
    return None


def matched_to(
    types: Mapping[str, TensorType | Wanted], arrays: Mapping[str, Array], bfloat16: Container[str] = ()
) -> dict[str, Array]:
    problems = [
        (f'"{name}" is not an input of the model.', suggestion(name, types)) for name in arrays if name not in types
    ]
    matched = {}
    for name, type in types.items():
        hint = f"Give {type.dtype} values of shape {list(type.shape)}."
        if name not in arrays:
            problems.append((f'Input "{name}" is missing.', hint))
        elif not _fits((array := np.asarray(arrays[name])).shape, type.shape):
            problems.append(
                (f'Input "{name}" has shape {list(array.shape)}.', layout_hint(array.shape, type.shape) or hint)
            )
        elif is_float(type.dtype) and array.dtype.kind in "iu" and array.dtype.itemsize <= 2:
            problems.append((f'Input "{name}" takes {type.dtype}, and was given {array.dtype}.', _RAW_DATA))
        elif (fitted := converted(array, type.dtype)) is None:
            problems.append((f'Input "{name}" holds {array.dtype} values that do not fit {type.dtype}.', hint))
        else:
            matched[name] = as_bfloat16(fitted) if name in bfloat16 else fitted
    if problems:
        raise ConversionError(*(error(Code.INVALID_INPUTS, message, hint) for message, hint in problems))
    return matched
