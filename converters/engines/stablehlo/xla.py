"""XLA's CPU client. These run in the helper process."""

import os
from collections.abc import Sequence
from importlib.metadata import version

import numpy as np

from converters.ir import Array


def start_jax() -> None:
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}


def start_xla() -> None:
    start_jax()
    import jax

    jax.devices("cpu")


def run_module(module: bytes, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
    start_jax()
    import jax
    from jaxlib import xla_client

    device = jax.devices("cpu")[0]
    executable = device.client.compile_and_load(module, [device], xla_client.CompileOptions())
    runs = (executable.execute([jax.device_put(x, device) for x in inputs]) for inputs in samples)
    return [[np.asarray(result) for result in results] for results in runs]


def xla_name() -> str:
    return f"XLA on the CPU (jaxlib {version('jaxlib')})"
