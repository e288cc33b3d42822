"""Implements the option `fixed_inputs`, which turns inputs into constants."""

from collections.abc import Mapping

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.importers.signature import DeclaredInput, bind_inputs
from converters.importers.source import Source
from converters.ir import Array
from converters.ir.types import converted
from converters.options import Options, suggestion


def _invalid(problem: str, hint: str) -> ConversionError:
    return ConversionError(error(Code.INVALID_OPTION, f'Option "fixed_inputs": {problem}.', hint))


def fixed_values(source: Source, options: Options) -> dict[str, Array]:
    declared = {one.name: one for one in source.inputs}
    values = {}
    for name, given in options.fixed_inputs.items():
        if name not in declared:
            raise _invalid(f'"{name}" is not an input', suggestion(name, declared))
        values[name] = _fitted(declared[name], given, options)
    return values


def _fitted(declared: DeclaredInput, given: object, options: Options) -> Array:
    """Converts the option's value to the input's type. One number fills the input, and a list gives its shape."""
    hint = f"Give one {declared.dtype} value, or nested lists in the input's shape."
    try:
        array = converted(np.array(given), declared.dtype)
    except ValueError:
        raise _invalid(f'the lists for "{declared.name}" differ in length', hint) from None
    if array is None:
        raise _invalid(f'the value for "{declared.name}" does not fit {declared.dtype}', hint)
    shapes = {name: shape for name, shape in options.input_shapes.items() if name == declared.name}
    if array.ndim or declared.dims is None:
        shapes[declared.name] = list(array.shape)
    dims = {name: size for name, size in options.dims.items() if name in (declared.dims or ())}
    try:
        types, _ = bind_inputs([declared], options.model_copy(update={"input_shapes": shapes, "dims": dims}), {})
    except ConversionError as failure:
        first = failure.diagnostics[0]
        raise _invalid(f"{first.message[0].lower()}{first.message[1:-1]}", first.hint or hint) from None
    return np.array(np.broadcast_to(array, types[declared.name].static_shape))


def without_fixed(arrays: Mapping[str, Array], fixed: Mapping[str, Array]) -> dict[str, Array]:
    """Drops the fixed inputs from sample inputs, which may hold them only with the fixed values."""
    for name in arrays.keys() & fixed.keys():
        given, value = converted(np.ravel(arrays[name]), fixed[name].dtype), fixed[name].ravel()
        if given is None or not np.array_equal(given, np.resize(value, given.size)):
            message = f'The samples have other values for input "{name}" than the option "fixed_inputs".'
            raise ConversionError(error(Code.INVALID_INPUTS, message, "Leave it out of the samples."))
    return {name: array for name, array in arrays.items() if name not in fixed}
