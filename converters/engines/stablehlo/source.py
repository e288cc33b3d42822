"""Reads and runs an uploaded StableHLO module. All of this runs in the helper process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from converters.engines.stablehlo.module import opened
from converters.engines.stablehlo.xla import run_module
from converters.ir import Array, StaticShape


@dataclass(frozen=True)
class ModuleFile:
    path: Path
    is_jax_export: bool


@dataclass
class Interface:
    input_types: list[str]
    input_names: list[str | None]
    output_names: list[str | None]
    symbolic_shapes: list[tuple[int | str | None, ...]]


Runtime = Callable[[ModuleFile, Sequence[Sequence[Array]]], list[list[Array]]]  # For samples of the same shapes.


# The core IR has these whole, which beats their expansions.
_KEPT_WHOLE = {"chlo.erf": "mhlo.erf", "chlo.top_k": "mhlo.topk"}


def read_interface(file: ModuleFile) -> Interface:
    with opened(file.path.read_bytes(), file.is_jax_export) as module:
        main = module.main

        def names(listing: str, key: str, count: int) -> list[str | None]:
            found = main.attributes[listing] if listing in main.attributes else [{}] * count
            return [str(attributes[key].value) if key in attributes else None for attributes in found]

        avals = module.exported.in_avals if module.exported else ()
        return Interface(
            [str(type) for type in main.type.inputs],
            names("arg_attrs", "jax.arg_info", len(main.type.inputs)),
            names("res_attrs", "jax.result_info", len(main.type.results)),
            [tuple(size if isinstance(size, int) else str(size) for size in x.shape) for x in avals],
        )


def write_generic(file: ModuleFile, shapes: Sequence[StaticShape], destination: Path) -> None:
    """With static shapes, and with CHLO and deprecated ops written in today's StableHLO."""
    with opened(file.path.read_bytes(), file.is_jax_export) as module:
        module.specialize(shapes)
        ir = module.ir
        for op in (op for op in module.operations() if op.name in _KEPT_WHOLE):
            attributes = {"call_target_name": ir.StringAttr.get(_KEPT_WHOLE[op.name])}
            types = [result.type for result in op.results]
            call = ir.Operation.create(
                "stablehlo.custom_call", types, list(op.operands), attributes, loc=op.location, ip=ir.InsertionPoint(op)
            )
            for old, new in zip(op.results, call.results, strict=True):
                old.replace_all_uses_with(new)
            op.erase()
        if any(op.name.startswith("chlo.") for op in module.operations()):
            module.apply("func.func(chlo-legalize-to-stablehlo)")
        module.apply("func.func(stablehlo-legalize-deprecated-ops{fail-on-unused=false})")
        with destination.open("wb") as text:
            module.module.operation.print(file=text, binary=True, print_generic_op_form=True, enable_debug_info=True)


def run_on_xla(file: ModuleFile, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
    with opened(file.path.read_bytes(), file.is_jax_export) as module:
        module.specialize([x.shape for x in samples[0]])
        return run_module(module.as_xla_takes_it(), samples)


def run_on_interpreter(file: ModuleFile, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
    from jaxlib.mlir.dialects import stablehlo

    with opened(file.path.read_bytes(), file.is_jax_export) as module:
        module.specialize([x.shape for x in samples[0]])
        module.apply("strip-debuginfo,func.func(chlo-legalize-to-stablehlo)")
        results = []
        for inputs in samples:
            pairs = zip(inputs, module.main.type.inputs, strict=True)
            arguments = [module.ir.Attribute.parse(f'dense<"0x{x.tobytes().hex()}"> : {type}') for x, type in pairs]
            results.append([np.array(result) for result in stablehlo.eval_module(module.module, arguments)])
        return results
