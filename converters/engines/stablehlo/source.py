"""Reads and runs an uploaded StableHLO module. All of this runs in the helper process."""

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from converters.engines.stablehlo.bfloat16 import uses_bfloat16, widen_bfloat16
from converters.engines.stablehlo.module import ParsedModule, Place, opened
from converters.engines.stablehlo.xla import run_module
from converters.ir import Array, StaticShape


@dataclass(frozen=True)
class ModuleFile:
    path: Path
    is_jax_export: bool


@dataclass
class Interface:
    input_types: list[str]
    output_types: list[str]
    has_bfloat16: bool
    input_names: list[str | None]
    output_names: list[str | None]
    symbolic_shapes: list[tuple[int | str | None, ...]]
    argument_names: list[str | None]  # Those of a JAX function.


Runtime = Callable[[ModuleFile, Sequence[Sequence[Array]]], list[list[Array]]]  # The samples share their shapes.
Shapes = Sequence[StaticShape] | None  # The shape of each argument. None leaves the module's dimensions open.


# The core IR has primitives for these ops, which are better than their expansions.
_KEPT_WHOLE = {"chlo.erf": "mhlo.erf", "chlo.top_k": "mhlo.topk"}


def _name_in(location: Any) -> str | None:
    """JAX gives each argument its Python name as a location, such as image or params['w']."""
    return str(location.name_str) if re.fullmatch(r'loc\("[^"]+"\)', str(location)) else None


def read_interface(file: ModuleFile) -> Interface:
    with opened(file.path.read_bytes(), file.is_jax_export) as module:
        main = module.main

        def names(listing: str, key: str, count: int) -> list[str | None]:
            found = main.attributes[listing] if listing in main.attributes else [{}] * count
            return [str(attributes[key].value) if key in attributes else None for attributes in found]

        results = names("res_attrs", "jax.result_info", len(main.type.results))
        avals = module.exported.in_avals if module.exported else ()
        return Interface(
            [str(type) for type in main.type.inputs],
            [str(type) for type in main.type.results],
            uses_bfloat16(module),
            names("arg_attrs", "jax.arg_info", len(main.type.inputs)),
            results,
            [tuple(size if isinstance(size, int) else str(size) for size in x.shape) for x in avals],
            [_name_in(x.location) if any(results) else None for x in main.entry_block.arguments],
        )


def _keep_whole(module: ParsedModule, op: Any) -> None:
    """Replaces a CHLO op with the custom call that JAX writes for it, which XLA runs too."""
    ir = module.ir
    settings = {"k": op.attributes["k"], "largest": ir.BoolAttr.get(True)} if "k" in op.attributes else {}
    attributes = {
        "call_target_name": ir.StringAttr.get(_KEPT_WHOLE[op.name]),
        "mhlo.attributes": ir.DictAttr.get(settings),
        "mhlo.version": ir.Attribute.parse("1 : i64"),
    }
    types = [result.type for result in op.results]
    call = ir.Operation.create(
        "stablehlo.custom_call", types, list(op.operands), attributes, loc=op.location, ip=ir.InsertionPoint(op)
    )
    for old, new in zip(op.results, call.results, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


@contextmanager
def _specialized(file: ModuleFile, shapes: Shapes) -> Iterator[ParsedModule]:
    with opened(file.path.read_bytes(), file.is_jax_export) as module:
        if shapes is not None:
            module.specialize(shapes)
        widen_bfloat16(module)
        yield module


@contextmanager
def _as_imported(file: ModuleFile, shapes: Shapes) -> Iterator[ParsedModule]:
    """Opens the module with CHLO, the shape dialect and deprecated ops rewritten in today's StableHLO."""
    with _specialized(file, shapes) as module:
        for op in (op for op in module.operations() if op.name in _KEPT_WHOLE):
            _keep_whole(module, op)
        if any(op.name.startswith("chlo.") for op in module.operations()):
            module.apply("func.func(chlo-legalize-to-stablehlo)")
        module.legalize_shape_dialect()
        module.apply("func.func(stablehlo-legalize-deprecated-ops{fail-on-unused=false})")
        yield module


def write_generic(file: ModuleFile, shapes: Shapes, destination: Path) -> None:
    with _as_imported(file, shapes) as module, destination.open("wb") as text:
        module.module.operation.print(file=text, binary=True, print_generic_op_form=True, enable_debug_info=True)


def write_part(
    file: ModuleFile,
    shapes: Sequence[StaticShape],
    inputs: Mapping[str, Place],
    kept: Container[int],
    outputs: Mapping[str, Place],
    destination: Path,
) -> None:
    """Writes a part of `main` as text. The operation indices are those of `write_generic`'s output."""
    with _as_imported(file, shapes) as module, destination.open("wb") as text:
        module.cut(inputs, kept, outputs)
        module.module.operation.print(file=text, binary=True, enable_debug_info=True)


def run_on_xla(file: ModuleFile, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
    with _specialized(file, [x.shape for x in samples[0]]) as module:
        return run_module(module.as_xla_takes_it(), samples)


def run_on_interpreter(file: ModuleFile, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
    from jaxlib.mlir.dialects import stablehlo

    with _specialized(file, [x.shape for x in samples[0]]) as module:
        module.apply("strip-debuginfo,func.func(chlo-legalize-to-stablehlo)")
        results = []
        for inputs in samples:
            pairs = zip(inputs, module.main.type.inputs, strict=True)
            arguments = [module.ir.Attribute.parse(f'dense<"0x{x.tobytes().hex()}"> : {type}') for x, type in pairs]
            results.append([np.array(result) for result in stablehlo.eval_module(module.module, arguments)])
        return results
