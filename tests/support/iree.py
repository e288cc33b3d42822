"""Compiles and runs a module with IREE, a consumer that verification doesn't use."""

import subprocess
import sys
from pathlib import Path

import numpy as np


def run_on_iree(module, dialect, array):
    """For a module with one input and one output. Its folder gets the files."""
    folder, tools = module.parent, Path(sys.executable).parent
    np.save(folder / "input.npy", array)
    device = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    flags = [f"--iree-input-type={dialect}", *device, "--iree-llvmcpu-target-cpu=host"]
    subprocess.run([tools / "iree-compile", module, *flags, "-o", "model.vmfb"], check=True, cwd=folder)
    flags = ["--module=model.vmfb", "--device=local-task", "--function=main", "--input=@input.npy"]
    subprocess.run([tools / "iree-run-module", *flags, "--output=@output.npy"], check=True, cwd=folder)
    return np.load(folder / "output.npy")
