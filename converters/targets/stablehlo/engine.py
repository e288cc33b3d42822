"""Calls into jaxlib, which has the only StableHLO bindings on PyPI. These run in the helper process."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from converters.ir import Array


def why_unwritable(version: str) -> str | None:
    from jaxlib.mlir.dialects import stablehlo

    oldest, newest = stablehlo.get_minimum_version(), stablehlo.get_current_version()
    low, wanted, high = (tuple(map(int, text.split("."))) for text in (oldest, version, newest))
    if not low <= wanted <= high:
        return f"{version} is outside {oldest} to {newest}, the versions that can be written"
    try:
        stablehlo.serialize_portable_artifact_str("module {}", version)
    except ValueError:
        return f"{version} is not a version of StableHLO"
    return None


def serialize(text: Path, portable: Path, version: str) -> None:
    from jaxlib.mlir.dialects import stablehlo

    portable.write_bytes(stablehlo.serialize_portable_artifact_str(text.read_bytes(), version))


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


def run_module(module: bytes, inputs: Sequence[Array]) -> list[Array]:
    start_jax()
    import jax
    from jaxlib import xla_client

    device = jax.devices("cpu")[0]
    executable = device.client.compile_and_load(module, [device], xla_client.CompileOptions())
    return [np.asarray(result) for result in executable.execute([jax.device_put(x, device) for x in inputs])]


def run(portable: Path, inputs: Sequence[Array], quantized_types: bool) -> list[Array]:
    from jaxlib.mlir.dialects import stablehlo

    read = _without_quantized_types if quantized_types else stablehlo.deserialize_portable_artifact_str
    return run_module(read(portable.read_bytes()), inputs)
