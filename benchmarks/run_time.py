"""Times modules on an outside engine, taking turns, so that a drifting machine treats them alike.

    python run_time.py xla|iree SAMPLE.npz MODULE...

SAMPLE.npz has the inputs in order, and then the expected output. It prints a line of JSON for each module.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

SECONDS, LEAST_TURNS = 15, 5


def on_xla(module: Path, inputs: list[np.ndarray]) -> Callable[[], np.ndarray]:
    import jax
    from jaxlib import xla_client

    jax.config.update("jax_enable_x64", True)
    device = jax.devices("cpu")[0]
    executable = device.client.compile_and_load(module.read_bytes(), [device], xla_client.CompileOptions())
    arguments = [jax.device_put(x, device) for x in inputs]
    return lambda: np.asarray(executable.execute(arguments)[0])


def on_iree(module: Path, inputs: list[np.ndarray]) -> Callable[[], np.ndarray]:
    from iree import runtime

    flags = ["--iree-input-type=tosa", "--iree-hal-target-device=local", "--iree-llvmcpu-target-cpu=host"]
    flags += ["--iree-hal-local-target-device-backends=llvm-cpu", "-o", compiled := module.with_suffix(".vmfb")]
    done = subprocess.run([Path(sys.executable).with_name("iree-compile"), module, *flags], capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace").partition("error: ")[2])
    loaded = runtime.load_vm_flatbuffer_file(str(compiled), driver="local-task")
    function = loaded[loaded.vm_module.function_names[0]]
    if "i64" not in function.vm_function.reflection["iree.abi.declaration"]:
        inputs = [x.astype(np.int32) if x.dtype == np.int64 else x for x in inputs]
    return lambda: function(*inputs).to_host()


def main(engine: str, sample: str, *modules: str) -> None:
    *inputs, expected = np.load(sample).values()
    results: dict[str, dict] = {}
    runs = {}
    for module in modules:
        try:
            run = {"xla": on_xla, "iree": on_iree}[engine](Path(module), inputs)
            error = float(np.abs(run() - expected).max() / np.abs(expected).max())
            runs[module], results[module] = run, {"error": error, "times": []}
        except Exception as failure:
            results[module] = {"failure": str(failure).strip().partition("\n")[0][:160]}
    started, turns = time.perf_counter(), 0
    while runs and ((turns := turns + 1) <= LEAST_TURNS or time.perf_counter() < started + SECONDS):
        for module, run in runs.items():
            before = time.perf_counter()
            run()
            results[module]["times"].append(time.perf_counter() - before)
    for result in results.values():
        times = result.pop("times", None)
        print(json.dumps(result | ({"seconds": statistics.median(times)} if times else {})), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
