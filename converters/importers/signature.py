"""Gives every dimension of a model's inputs a size."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from converters.diagnostics import Code, ConversionError, Diagnostic, error, warning
from converters.engines.inputs import layout_hint
from converters.importers.dimensions import size_of, variables_of
from converters.ir import DType, TensorType
from converters.limits import current_limits, over_limit
from converters.options import Options, suggestion

Dimension = int | str | None  # A size, a name, or neither.

_BATCH_NAME = re.compile(r".*batch.*|[nb]|bs|bsz|(n|num)_?(images|examples)", re.IGNORECASE)
# What tf2onnx, torch.export, torch.onnx, Paddle and others call a dimension that its author did not name.
_GENERATED_NAME = re.compile(r"unk_*\d*|[sd]\d+|.*dynamic.*|(.*_)?dim_?\d+|none_?\d*|[?*]", re.IGNORECASE)


@dataclass(frozen=True)
class DeclaredInput:
    name: str
    dtype: DType
    dims: tuple[Dimension, ...] | None  # None when even the rank is unknown.

    def with_names(self, only: Container[str] | None = None) -> "DeclaredInput":
        """Names each nameless dimension after the input and its axis, such as x_1, which is how options refer to it."""
        names = [f"{self.name}_{axis}" for axis in range(len(self.dims or ()))]
        pairs = zip(self.dims or (), names, strict=True)
        dims = tuple(name if dim is None and (only is None or name in only) else dim for dim, name in pairs)
        return replace(self, dims=self.dims and dims)

    def __str__(self) -> str:
        dims = "any shape" if self.dims is None else ", ".join("?" if d is None else str(d) for d in self.dims)
        return f'"{self.name}" [{dims}]'


def has_open_batch(one: DeclaredInput, inputs: Sequence[DeclaredInput]) -> bool:
    """True if the leading dimension of `one` is open, and is plausibly a batch size.

    A name decides: `batch` and `N` are, and `seq` is not. A nameless dimension is, unless another axis is called the
    batch. That of a vector, such as a waveform, is only if an input of a higher rank has an open batch too.
    The side of a square matrix never is.
    """
    if not one.dims or isinstance(leading := one.dims[0], int) or (leading and leading in one.dims[1:]):
        return False
    if leading is not None and leading != f"{one.name}_0" and not _GENERATED_NAME.fullmatch(leading):
        return all(map(_BATCH_NAME.fullmatch, variables_of(leading)))
    if len(one.dims) == 1:
        return any(has_open_batch(other, inputs) for other in inputs if len(other.dims or ()) > 1)
    return not any("batch" in str(dim).lower().removeprefix(one.name.lower()) for dim in one.dims[1:])


def batch_dimensions(inputs: Sequence[DeclaredInput]) -> set[str]:
    """Returns the dimensions that become 1 if nothing binds them, by the names that options use."""
    leading = (dim for one in inputs if has_open_batch(one, inputs) for dim in (one.with_names().dims or ())[:1])
    return {name for dim in leading for name in variables_of(str(dim))}


def with_bound_dimensions(one: DeclaredInput, options: Options) -> DeclaredInput:
    """Returns the input with the sizes that `dims` and `input_shapes` give it. Its other dimensions stay open."""
    if one.name in options.input_shapes:
        return replace(one, dims=tuple(options.input_shapes[one.name]))
    dims = one.with_names(only={*options.dims, *options.max_dims}).dims
    return replace(one, dims=dims and tuple(options.dims.get(x, x) if isinstance(x, str) else x for x in dims))


def bind_inputs(
    inputs: Sequence[DeclaredInput], options: Options, sample_shapes: Mapping[str, Sequence[int]]
) -> tuple[dict[str, TensorType], list[Diagnostic]]:
    """Binds each dimension from the options, and then from the sample inputs.

    An unbound batch size becomes 1.
    """
    inputs = [one.with_names(only=options.dims) for one in inputs]
    shapes = {**sample_shapes, **options.input_shapes}
    sizes = dict(options.dims)
    found = _misnamed(inputs, options)
    for declared in inputs:
        if declared.name in shapes and (conflict := _adopt(declared, shapes[declared.name], sizes)):
            code = Code.INVALID_OPTION if declared.name in options.input_shapes else Code.INVALID_INPUTS
            message = f"The shape {list(shapes[declared.name])} does not fit input {declared}: {conflict}."
            hint = layout_hint(shapes[declared.name], ["?" if dim is None else dim for dim in declared.dims or ()])
            found.append(error(code, message, hint or "Give shapes that agree with the model and with each other."))

    open_inputs = [declared for declared in inputs if declared.name not in shapes]
    batched = [declared for declared in open_inputs if has_open_batch(declared, inputs)]
    found += _default_batch(batched, sizes)
    for declared in open_inputs:
        dims = [size_of(dim, sizes) if isinstance(dim, str) else dim for dim in declared.dims or ()]
        if declared in batched and declared.dims and declared.dims[0] is None:
            dims[0] = 1
        if declared.dims is not None and None not in dims:
            shapes[declared.name] = [dim for dim in dims if dim is not None]
    if unbound := [declared for declared in inputs if declared.name not in shapes]:
        found.append(_unbound(unbound, batched, sizes))
    found += _unused_dims(inputs, options, matters=bool(found))

    if any(diagnostic.severity == "error" for diagnostic in found):
        raise ConversionError(*found)
    types = {one.name: TensorType(one.dtype, tuple(shapes[one.name])) for one in inputs}
    for name, type in types.items():
        if type.nbytes > (megabytes := current_limits().max_input_mb) << 20:
            message = f'Input "{name}" is {type}, which takes {type.nbytes >> 20:,} MB. The limit is {megabytes:,} MB.'
            raise over_limit(message, "max_input_mb")
    return types, found


def _misnamed(inputs: Sequence[DeclaredInput], options: Options) -> list[Diagnostic]:
    names = [declared.name for declared in inputs]
    return [
        error(Code.INVALID_OPTION, f'input_shapes names "{name}", which is not an input.', suggestion(name, names))
        for name in options.input_shapes
        if name not in names and name not in options.fixed_inputs
    ]


def _unused_dims(inputs: Sequence[DeclaredInput], options: Options, matters: bool) -> list[Diagnostic]:
    """Reports names in `dims` that no input has.

    That is likely a typo if something is unbound, and harmless otherwise.
    """
    symbols = [dim for declared in inputs for dim in declared.dims or () if isinstance(dim, str)]
    names = dict.fromkeys(name for dim in symbols for name in (dim, *variables_of(dim)))
    report = error if matters else warning
    return [
        report(Code.INVALID_OPTION, f'dims names "{name}", which no input has.', suggestion(name, names))
        for name in options.dims
        if name not in names
    ]


def _adopt(declared: DeclaredInput, shape: Sequence[int], sizes: dict[str, int]) -> str | None:
    """Learns named sizes from a whole shape. Returns the contradiction, if there is one."""
    if declared.dims is None:
        return None
    if len(shape) != len(declared.dims):
        return f"its rank is {len(declared.dims)}"
    for axis, (dim, size) in enumerate(zip(declared.dims, shape, strict=True)):
        if isinstance(dim, int) and dim != size:
            return f"axis {axis} is fixed at {dim}"
        if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
            return f'"{dim}" is already {sizes[dim]}'
    return None


def _default_batch(inputs: Sequence[DeclaredInput], sizes: dict[str, int]) -> list[Diagnostic]:
    found = []
    for declared in inputs:
        leading = declared.dims[0] if declared.dims else 0
        if isinstance(leading, str) and size_of(leading, sizes) is None:
            names = (name for name in variables_of(leading) if name not in sizes)
            leading = next((name for name in names if size_of(leading, {**sizes, name: 1})), leading)
            sizes[leading] = 1
            hint = f'For another size, pass --dim {leading}=N (option "dims").'
        elif leading is None:
            hint = f'For another size, pass --input-shape {declared.name}=... (option "input_shapes").'
        else:
            continue
        message = f"The leading dimension of input {declared} is unbound. It was taken for a batch size, and set to 1."
        found.append(warning(Code.DEFAULTED_DIMENSION, message, hint))
    return found


def _unbound(inputs: Sequence[DeclaredInput], batched: Sequence[DeclaredInput], sizes: Mapping[str, int]) -> Diagnostic:
    symbols = [d for one in inputs for d in one.dims or () if isinstance(d, str) and size_of(d, sizes) is None]
    names = dict.fromkeys(name for d in symbols for name in variables_of(d) if name not in sizes)
    nameless = [one.name for one in inputs if one.dims is None or None in one.dims[1 if one in batched else 0 :]]
    ways = []
    if names:
        ways.append(" ".join(f"--dim {name}=N" for name in names) + ' (option "dims")')
    if nameless:
        ways.append(" ".join(f"--input-shape {name}=N,N,..." for name in nameless) + ' (option "input_shapes")')
    what = ", ".join([*names, *(f'unnamed ones of "{name}"' for name in nameless)])
    message = f"Unbound dimensions: {what}. They are in {', '.join(map(str, inputs))}."
    return error(Code.UNBOUND_DIMENSION, message, f"Pass {' and '.join(ways)}.")
