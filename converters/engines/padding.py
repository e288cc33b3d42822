"""Converts between tensors of their true shapes and an artifact's padded ones."""

from collections.abc import Mapping, Sequence

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, error
from converters.engines.reference import Arrays
from converters.ir import Array
from converters.ir.types import I32
from converters.manifest import OpenDimension, Padding, TensorInfo


def _invalid(message: str, hint: str) -> ConversionError:
    return ConversionError(error(Code.INVALID_INPUTS, message, hint))


def sizes_in(arrays: Arrays, infos: Sequence[TensorInfo]) -> dict[str, int]:
    """Returns the sizes of the open dimensions. Raises ConversionError if two arrays disagree."""
    sizes: dict[str, int] = {}
    for info in (info for info in infos if info.padded_shape):
        for name, size in zip(info.padded_shape or (), np.shape(arrays[info.name]), strict=True):
            if isinstance(name, str) and sizes.setdefault(name, size) != size:
                raise _invalid(
                    f'"{info.name}" has {size} for {name}, and another has {sizes[name]}.', "Make them agree."
                )
    return sizes


def with_padding(arrays: Arrays, infos: Sequence[TensorInfo]) -> dict[str, Array]:
    """Pads each array with zeros to its capacity, and crops what lies beyond."""
    padded = dict(arrays)
    for info in (info for info in infos if info.padded_shape):
        kept = np.asarray(arrays[info.name])[tuple(map(slice, info.shape))]
        padded[info.name] = np.pad(kept, [(0, most - size) for most, size in zip(info.shape, kept.shape, strict=True)])
    return padded


def without_padding(arrays: Arrays, infos: Sequence[TensorInfo], sizes: Mapping[str, int]) -> dict[str, Array]:
    cropped = dict(arrays)
    for info in (info for info in infos if info.padded_shape):
        shape = [sizes[size] if isinstance(size, str) else size for size in info.padded_shape or ()]
        cropped[info.name] = np.array(arrays[info.name][tuple(map(slice, shape))], order="C")
    return cropped


def by_name(dimensions: Sequence[OpenDimension], sizes: Array) -> dict[str, int]:
    return {dimension.name: int(size) for dimension, size in zip(dimensions, sizes, strict=False)}


def padded_inputs(arrays: Arrays, infos: Sequence[TensorInfo], padding: Padding) -> dict[str, Array]:
    """Pads the inputs, and adds the one that lists their sizes. Raises ConversionError if a size is out of bounds."""
    sizes = sizes_in(arrays, infos)
    for dimension in padding.input_dimensions:
        if not dimension.least <= sizes[dimension.name] <= dimension.most:
            message = (
                f"{dimension.name} is {sizes[dimension.name]}, and must be from {dimension.least} to {dimension.most}."
            )
            raise _invalid(message, 'For more, convert the model with a higher bound in "max_dims".')
    listed = np.array([sizes[dimension.name] for dimension in padding.input_dimensions], I32)
    return with_padding(arrays, infos) | ({padding.sizes: listed} if padding.sizes else {})


def padded_outputs(arrays: Arrays, infos: Sequence[TensorInfo], padding: Padding) -> dict[str, Array]:
    """Pads a model's own outputs, and adds the output that lists their sizes."""
    if padding.output_sizes is None:
        return dict(arrays)
    sizes = sizes_in(arrays, infos)
    listed = np.array([sizes[dimension.name] for dimension in padding.output_dimensions], I32)
    return with_padding(arrays, infos) | {padding.output_sizes: listed}


def failed_check(padding: Padding, checks: Array) -> Diagnostic | None:
    """Returns the reason that a run's outputs are invalid, or None if all checks passed."""
    for dimension, needed in zip(padding.measured, checks, strict=False):
        if needed > dimension.most:
            message = f'"{dimension.node}" needs a size of {needed} on these inputs, and its bound is {dimension.most}.'
            hint = f"Convert the model with --option 'max_dims={{\"{dimension.node}\": {needed}}}', or more."
            return error(Code.SIZE_OVERFLOW, message, hint).model_copy(update={"node": dimension.node})
    for constraint, is_broken in zip(padding.constraints, checks[len(padding.measured) :], strict=True):
        if is_broken:
            message = f"The artifact needs that {constraint}, which these inputs break."
            return error(Code.INVALID_INPUTS, message, "The report's `constraints` lists what it needs.")
    return None


def true_outputs(arrays: Arrays, infos: Sequence[TensorInfo], padding: Padding) -> dict[str, Array]:
    """Crops the model's own outputs to their true shapes, and drops those that carry sizes and checks."""
    own = {name: x for name, x in arrays.items() if name != padding.checks}
    sizes = by_name(padding.output_dimensions, own.pop(padding.output_sizes)) if padding.output_sizes else {}
    return without_padding(own, infos, sizes)
