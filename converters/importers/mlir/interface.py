"""Finds a module's entry function, and the names and types of its inputs and outputs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from converters.diagnostics import Code, ConversionError, NodeError, error
from converters.formats.mlir.syntax import Function, Type
from converters.importers.signature import DeclaredInput
from converters.limits import check_node_count


def entry_of(functions: Mapping[str, Function]) -> Function:
    public = [function for function in functions.values() if function.is_public]
    if "main" not in functions and len(public) != 1:
        names = ", ".join(function.name for function in public) or "none"
        message = f"The module has no function `main`, and no single public function (it has {names})."
        raise ConversionError(error(Code.INVALID_MODEL, message, "Name the one to convert `main`."))
    return functions.get("main") or public[0]


def interface_names(given: Sequence[Any], count: int, stem: str) -> list[str]:
    """Names the inputs or outputs. One without a unique name of its own is numbered."""
    names = [name if isinstance(name, str) and name else None for name in (*given, *[None] * count)[:count]]
    names = [name if names.count(name) == 1 else None for name in names]
    for number, name in enumerate(names):
        fallback = f"{stem}_{number}"
        while name is None and fallback in names:
            fallback += "_"
        names[number] = name or fallback
    return [str(name) for name in names]


def declared_inputs(names: Sequence[str], types: Sequence[Type]) -> list[DeclaredInput]:
    if refused := [(name, type) for name, type in zip(names, types, strict=True) if type.dtype is None]:
        raise ConversionError(*(unsupported_type(type).at(name, "Input") for name, type in refused))
    return [DeclaredInput(name, t.dtype, t.dims) for name, t in zip(names, types, strict=True) if t.dtype is not None]


def unsupported_type(type: Type) -> NodeError:
    hint = "Export the model with bool, 8- to 64-bit integers, and float16, 32 or 64."
    return NodeError(f"the type {type.text[:200]} is not supported", hint, Code.UNSUPPORTED_TYPE)


def count_operators(functions: Mapping[str, Function]) -> Counter[str]:
    """Counts the uses of each operator. Refuses a module with too many nodes."""
    bodies = {
        f"@{name}": Counter(
            f"@{op.attributes.get('callee')}" if op.name == "func.call" else op.name
            for op in function.body.walk()
            if not op.name.endswith((".return", ".yield"))
        )
        for name, function in functions.items()
    }
    check_node_count(bodies[f"@{entry_of(functions).name}"], bodies)
    return Counter({name: n for name, n in sum(bodies.values(), Counter[str]()).items() if not name.startswith("@")})
