"""Splits the arrays that a user sends into samples."""

from collections.abc import Mapping, Sequence

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.importers.signature import DeclaredInput
from converters.ir import Array
from converters.options import Options

HOW_TO_STACK = "Stack the samples along a first axis of each array, or join them along the batch axis."


def _count(declared: DeclaredInput, array: Array, options: Options, open_batch: int | None) -> int:
    """0 if the array has just the shape of one sample, or of none."""
    dims = options.input_shapes.get(declared.name, declared.dims)
    if dims is None or array.ndim not in (len(dims), len(dims) + 1) or not array.ndim:
        return 0
    if array.ndim > len(dims):
        return len(array)
    batch = dims[0] if isinstance(dims[0], int) else options.dims.get(dims[0] or "", open_batch)
    return len(array) // batch if batch and len(array) > batch and len(array) % batch == 0 else 0


def split_samples(
    inputs: Sequence[DeclaredInput], arrays: Mapping[str, Array], options: Options, open_batch: int | None = None
) -> list[dict[str, Array]]:
    """An array with the shape of one sample is in every sample. What fits no shape is left for `matched_to`.

    A batch axis that nothing binds has the size `open_batch`, or else that of the array.
    """
    stacks = {}
    for declared in (one for one in inputs if one.name in arrays):
        array = np.asarray(arrays[declared.name])
        if count := _count(declared, array, options, open_batch):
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
