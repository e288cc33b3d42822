"""XLA's CPU client. These run in the helper process."""

import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from importlib.metadata import version
from typing import Any

import numpy as np

from converters.ir import Array

_MOST_BYTES_KEPT = 1 << 20  # A larger module would hold on to its weights.


def start_jax() -> None:
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}


def start_xla() -> None:
    _device()


def _device() -> Any:
    start_jax()
    import jax

    return jax.devices("cpu")[0]


def compiled(module: bytes) -> Any:
    device = _device()
    from jaxlib import xla_client

    return device.client.compile_and_load(module, [device], xla_client.CompileOptions())


@lru_cache(maxsize=2)
def _compiled_once(module: bytes) -> Any:
    """Caches a compilation. A small module takes far longer to compile than to run, and is often run again."""
    return compiled(module)


def on_device(arrays: Iterable[Array]) -> list[Any]:
    device = _device()
    import jax

    return [jax.device_put(x, device) for x in arrays]


def run_module(module: bytes, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
    executable = _compiled_once(module) if len(module) <= _MOST_BYTES_KEPT else compiled(module)
    return [[np.asarray(result) for result in executable.execute(on_device(inputs))] for inputs in samples]


def xla_name() -> str:
    return f"XLA on the CPU (jaxlib {version('jaxlib')})"
