"""Types for a model's inputs in which the unbound dimensions stay open."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from converters.diagnostics import Code, ConversionError, Diagnostic, error
from converters.importers.dimensions import formula_at, variables_of
from converters.importers.signature import DeclaredInput, bind_inputs
from converters.importers.source import Source
from converters.ir import TensorType
from converters.ir.symbols import Symbols
from converters.options import Options

# Not 1, at which exporters' shape logic takes other paths. Many strides divide the second.
_LEADING_EXAMPLE, _EXAMPLE = 2, 64


def open_inputs(
    source: Source, options: Options, sample_shapes: Mapping[str, Sequence[int]], symbols: Symbols
) -> tuple[dict[str, TensorType], list[Diagnostic]]:
    """Options bind dimensions. Sample inputs only give the examples that assumptions are decided by."""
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
    sizes: dict[str, Any] = {x: symbols.size(x, n) for x, n in examples.items() if x not in (*bound, *formulas)} | bound
    sizes |= {dim: formula_at(dim, sizes) for dim in formulas if dim not in bound}
    if symbols.examples and not source.takes_open_dimensions:
        message = (
            f'Option "dynamic" takes ONNX models only, and this one has open dimensions: {", ".join(symbols.examples)}.'
        )
        raise ConversionError(error(Code.INVALID_OPTION, message, "Bind them, or use the module as it is."))
    at_examples = options.model_copy(update={"dims": symbols.examples | bound})
    _, notes = bind_inputs(inputs, at_examples, {})  # For its errors and warnings.
    shapes = {one.name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in one.dims or ()) for one in inputs}
    return {one.name: TensorType(one.dtype, shapes[one.name]) for one in inputs}, notes  # type: ignore[arg-type]


def _named(one: DeclaredInput, options: Options, sample_shapes: Mapping[str, Sequence[int]]) -> DeclaredInput:
    dims = one.dims
    if dims is None and (shape := options.input_shapes.get(one.name, sample_shapes.get(one.name))) is not None:
        dims = (None,) * len(shape)
    return replace(one, dims=dims and tuple(f"{one.name}_{n}" if dim is None else dim for n, dim in enumerate(dims)))
