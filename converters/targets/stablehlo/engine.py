"""Calls into jaxlib, which has the only StableHLO bindings on PyPI. These run in the helper process."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from converters.ir import Array, TensorType
from converters.mlir.writer import tensor_type


def _bindings() -> Any:
    from jaxlib.mlir._mlir_libs import _stablehlo  # Without the classes of its ops, which load slowly.

    return _stablehlo


def bindings_version() -> str:
    return str(_bindings().get_current_version())


def why_unwritable(version: str) -> str | None:
    oldest, newest = _bindings().get_minimum_version(), bindings_version()
    low, wanted, high = (tuple(map(int, text.split("."))) for text in (oldest, version, newest))
    if not low <= wanted <= high:
        return f"{version} is outside {oldest} to {newest}, the versions that can be written"
    try:
        serialize(b"module {}", version)
    except ValueError:
        return f"{version} is not a version of StableHLO"
    return None


def serialize(text: bytes, version: str) -> bytes:
    return bytes(_bindings().serialize_portable_artifact_str(text, version))


def check_same_program(text: Path, portable: Path, version: str) -> None:
    """Then running one runs both."""
    if serialize(text.read_bytes(), version) != portable.read_bytes():
        raise ValueError(f"{portable.name} and {text.name} hold different programs")


def _without_quantized_types(portable: bytes) -> bytes:
    """XLA refuses them, so StableHLO's own pass lowers them first."""
    from jaxlib.mlir import ir, passmanager
    from jaxlib.mlir.dialects import stablehlo

    with ir.Context() as context:
        stablehlo.register_dialect(context)
        stablehlo.register_stablehlo_passes()
        module = stablehlo.deserialize_portable_artifact(context, portable)
        passmanager.PassManager.parse("builtin.module(func.func(stablehlo-legalize-quant-to-math))").run(
            module.operation
        )
        module.operation.write_bytecode(buffer := io.BytesIO())
    return buffer.getvalue()


def start_jax() -> None:
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}


def start_xla() -> None:
    start_jax()
    import jax

    jax.devices("cpu")


def run_module(module: bytes, inputs: Sequence[Array]) -> list[Array]:
    start_jax()
    import jax
    from jaxlib import xla_client

    device = jax.devices("cpu")[0]
    executable = device.client.compile_and_load(module, [device], xla_client.CompileOptions())
    return [np.asarray(result) for result in executable.execute([jax.device_put(x, device) for x in inputs])]


def _specialized(module: bytes, inputs: Sequence[Array]) -> bytes:
    """XLA takes static shapes only. StableHLO's own passes refine them, and check the module's assertions."""
    start_jax()
    from jax._src.interpreters.mlir import make_ir_context
    from jaxlib import _jax
    from jaxlib.mlir import ir, passmanager
    from jaxlib.mlir.dialects import stablehlo

    stablehlo.register_stablehlo_passes()
    types = ",".join(tensor_type(TensorType(x.dtype, x.shape)) for x in inputs)

    def refined(parsed: Any) -> bytes:
        passes = f"builtin.module(strip-debuginfo,stablehlo-refine-arguments{{types='{types}'}})"
        passmanager.PassManager.parse(passes).run(parsed.operation)
        parsed.operation.write_bytecode(buffer := io.BytesIO())
        checks = {"enable_shape_assertions": True, "validate_static_shapes": True}
        return bytes(_jax.mlir.refine_polymorphic_shapes(buffer.getvalue(), **checks))

    with make_ir_context(), ir.Location.unknown():
        try:
            return refined(ir.Module.parse(module))
        except Exception:  # An op may object to the sizes before the assertion that says why is looked at.
            refined(_only_assertions(ir.Module.parse(module)))
            raise


def _only_assertions(module: Any) -> Any:
    from jaxlib.mlir import ir

    main = module.body.operations[0]
    *body, end = block = list(main.regions[0].blocks[0].operations)
    with ir.InsertionPoint(end):
        ir.Operation.create("func.return")
    last = max((n for n, op in enumerate(body) if op.operation.name == "stablehlo.custom_call"), default=-1)
    for op in reversed(block[last + 1 :]):
        op.operation.erase()
    arguments = [argument.type for argument in main.regions[0].blocks[0].arguments]
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(arguments, []))
    del main.attributes["res_attrs"]
    return module


def run(portable: Path, inputs: Sequence[Array], quantized_types: bool, dynamic: bool) -> list[Array]:
    from jaxlib.mlir.dialects import stablehlo

    read = _without_quantized_types if quantized_types else stablehlo.deserialize_portable_artifact_str
    module = read(portable.read_bytes())
    return run_module(_specialized(module, inputs) if dynamic and inputs else module, inputs)
