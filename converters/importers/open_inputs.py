"""Types for a model's inputs in which the unbound dimensions stay open."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from converters.diagnostics import Code, ConversionError, Diagnostic, error
from converters.importers.dimensions import formula_at, variables_of
from converters.importers.signature import DeclaredInput, bind_inputs
from converters.importers.source import Source
from converters.ir import TensorType
from converters.ir.symbols import Symbols, example_of, guard_at_least
from converters.options import Options

# Not 1, at which exporters' shape logic takes other paths. Many strides divide the second.
_LEADING_EXAMPLE, _EXAMPLE = 2, 64


def open_inputs(
    source: Source, options: Options, sample_shapes: Mapping[str, Sequence[int]], symbols: Symbols
) -> tuple[dict[str, TensorType], list[Diagnostic]]:
    """Leaves open each dimension that the options don't bind. Samples only give the example sizes for guards."""
    inputs = [_named(one, options, sample_shapes) for one in source.inputs]
    bound, examples = dict(options.dims), dict[str, int]()
    for one in inputs:
        for axis, dim in enumerate(one.dims or ()):
            if isinstance(dim, str):
                given, sample = (
                    shapes.get(one.name, ())[axis : axis + 1] for shapes in (options.input_shapes, sample_shapes)
                )
                bound |= {dim: given[0]} if given else {}
                examples.setdefault(dim, max(2, *sample) if sample else _EXAMPLE if axis else _LEADING_EXAMPLE)

    # A formula counts as one only if the artifact can read each of its names off some input.
    formulas = [dim for dim in examples if variables_of(dim) != [dim] and set(variables_of(dim)) <= {*examples, *bound}]
    names = [name for name in examples if name not in (*bound, *formulas)]
    examples = {name: min(size, options.max_dims.get(name, size)) for name, size in examples.items()}
    sizes: dict[str, Any] = {x: symbols.size(x, examples[x], _least(x, inputs, source)) for x in names} | bound
    for name in (name for name in names if name in options.max_dims):
        guard_at_least(options.max_dims[name], sizes[name])  # The artifact then asserts the bound.
    sizes |= {dim: formula_at(dim, sizes) for dim in formulas if dim not in bound}
    at_examples = options.model_copy(update={"dims": symbols.examples | bound})
    _, notes = bind_inputs(inputs, at_examples, {})  # For its errors and warnings.
    shapes = {one.name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in one.dims or ()) for one in inputs}
    return {one.name: TensorType(one.dtype, shapes[one.name]) for one in inputs}, notes  # type: ignore[arg-type]


def bounded_inputs(
    source: Source, options: Options, sample_shapes: Mapping[str, Sequence[int]], symbols: Symbols
) -> tuple[dict[str, TensorType], list[Diagnostic]]:
    """Leaves open the dimensions in `max_dims`, with their bounds as examples, and binds the others as usual."""
    named = [_named(one, options, sample_shapes) for one in source.inputs]
    plain = {dim for one in named for dim in one.dims or () if isinstance(dim, str)}
    bounds = {name: most for name, most in options.max_dims.items() if name in plain}
    if not bounds:
        return bind_inputs(source.inputs, options, sample_shapes)
    sizes: dict[str, Any] = {x: symbols.size(x, most, _least(x, named, source), most) for x, most in bounds.items()}

    def is_open(dim: object) -> bool:
        return isinstance(dim, str) and not bounds.keys().isdisjoint({dim, *variables_of(dim)})

    dims = dict(options.dims)
    for one in named:
        if one.name in options.input_shapes and any(map(is_open, one.dims or ())):
            message = f'"input_shapes" fixes the shape of input {one}, which "max_dims" leaves open.'
            raise ConversionError(error(Code.INVALID_OPTION, message, 'Bind its other dimensions with "dims".'))
        for dim, size in zip(one.dims or (), sample_shapes.get(one.name, ()), strict=False):
            if isinstance(dim, str) and not is_open(dim):
                dims.setdefault(dim, size)
    types, notes = bind_inputs(named, options.model_copy(update={"dims": dims | bounds}), {})
    stated = [(dim, size) for one in named for dim, size in zip(one.dims or (), types[one.name].shape, strict=False)]
    sizes = {dim: size for dim, size in stated if isinstance(dim, str)} | dims | sizes
    for one in (one for one in named if one.dims):
        pairs = zip(one.dims or (), types[one.name].shape, strict=True)
        shape = [
            (sizes[dim] if dim in bounds else formula_at(str(dim), sizes)) if is_open(dim) else n for dim, n in pairs
        ]
        types[one.name] = TensorType(one.dtype, tuple(shape))  # type: ignore[arg-type]
    return types, notes


def without_used_sizes(source: Source, options: Options) -> Options:
    """Drops the sizes that describe inputs which the source no longer has."""
    left = {
        key: {name: size for name, size in getattr(options, key).items() if name not in source.used_sizes}
        for key in ("dims", "input_shapes")
    }
    return options.model_copy(update=left)


def bound_dimensions(source: Source, types: Mapping[str, TensorType]) -> dict[str, int]:
    """Returns the size that `types` gives each dimension that the source leaves open, unless it is open there too."""
    shapes = {name: list(map(example_of, type.shape)) for name, type in types.items()}
    named = (_named(one, Options(), shapes) for one in source.inputs)
    pairs = (pair for one in named for pair in zip(one.dims or (), types[one.name].shape, strict=False))
    return {dim: size for dim, size in pairs if isinstance(dim, str) and isinstance(size, int) and size}


def open_dimension_names(inputs: Sequence[DeclaredInput], options: Options) -> list[str]:
    """Returns the dimensions that neither the model nor `input_shapes` fixes, by the names that options use."""
    named = [_named(one, options, {}) for one in inputs]
    fixed = {dim for one in named if one.name in options.input_shapes for dim in one.dims or ()}
    dims = (dim for one in named for dim in one.dims or () if isinstance(dim, str) and dim not in fixed)
    return list(dict.fromkeys(name for dim in dims for name in variables_of(dim) if name not in fixed))


def _least(name: str, inputs: Sequence[DeclaredInput], source: Source) -> int:
    """Returns a dimension's minimum: 0 for a KV cache's length, and otherwise 1, with which far more can be proved."""
    having = [one for one in inputs if name in (one.dims or ())]
    return 0 if all(name in (one.dims or ())[1:] and source.may_be_empty(one.name) for one in having) else 1


def _named(one: DeclaredInput, options: Options, sample_shapes: Mapping[str, Sequence[int]]) -> DeclaredInput:
    dims = one.dims
    if dims is None and (shape := options.input_shapes.get(one.name, sample_shapes.get(one.name))) is not None:
        dims = (None,) * len(shape)
    return replace(one, dims=dims).with_names()
