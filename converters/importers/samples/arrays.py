"""Splits the arrays that a user sends into samples."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.importers.signature import DeclaredInput, has_open_batch
from converters.ir import Array
from converters.options import Options, suggestion

HOW_TO_STACK = "Stack the samples along a first axis of each array, or join them along the batch axis."


def _count(declared: DeclaredInput, array: Array, options: Options, open_batch: int | None) -> int:
    """Returns how many samples the array stacks, or 0 if it has the shape of a single sample or fits no shape."""
    dims = options.input_shapes.get(declared.name, declared.dims)
    if dims is None or array.ndim not in (len(dims), len(dims) + 1) or not array.ndim:
        return 0
    if array.ndim > len(dims):
        return len(array)
    batch = dims[0] if isinstance(dims[0], int) else options.dims.get(dims[0] or "", open_batch)
    return len(array) // batch if batch and len(array) > batch and len(array) % batch == 0 else 0


def require_names(inputs: Sequence[DeclaredInput], arrays: Mapping[str, Array]) -> None:
    """Checks the arrays' names. This comes before binding dimensions, which would otherwise get the blame."""
    names = [one.name for one in inputs]
    found = []
    for name in (name for name in arrays if name not in names):
        hint = suggestion(name, names)
        if re.fullmatch(r"arr_\d+", name) and names:
            hint = f"Name each array for its input: numpy.savez(path, **{{{names[0]!r}: array}})."
        found.append(error(Code.INVALID_INPUTS, f'"{name}" is not an input of the model.', hint))
    for missing in (one for one in inputs if one.name not in arrays):
        hint = f"Give {missing.dtype} values for {missing}."
        found.append(error(Code.INVALID_INPUTS, f'Input "{missing.name}" is missing.', hint))
    if found:
        raise ConversionError(*found)


def split_samples(
    inputs: Sequence[DeclaredInput], arrays: Mapping[str, Array], options: Options, open_batch: int | None = None
) -> list[dict[str, Array]]:
    """Splits stacked arrays into samples. An array with the shape of one sample goes into every sample.

    An array that fits no shape is left for `matched_to` to report. An unbound batch axis has the size `open_batch`, or
    else that of the array.
    """
    require_names(inputs, arrays)
    stacks = {}
    for declared in inputs:
        array = np.asarray(arrays[declared.name])
        if count := _count(declared, array, options, open_batch if has_open_batch(declared, inputs) else None):
            rank = len(options.input_shapes.get(declared.name, declared.dims or ()))
            stacks[declared.name] = array if array.ndim > rank else np.stack(np.split(array, count))
    counts = {name: len(stack) for name, stack in stacks.items()}
    if len(set(counts.values())) > 1:
        listing = ", ".join(f'{count} of "{name}"' for name, count in counts.items())
        message = f"The inputs do not hold the same number of samples: {listing}."
        raise ConversionError(error(Code.INVALID_INPUTS, message, HOW_TO_STACK))
    return [
        {**arrays, **{name: stack[number, ...] for name, stack in stacks.items()}}
        for number in range(max(counts.values(), default=1))
    ]
