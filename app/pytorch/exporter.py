"""Runs in the user's Python, which has PyTorch and need not have this project: exporter.py MODEL ONNX FOLDER.

It writes the ONNX file, and saves PyTorch's results for a few samples in FOLDER, as inputs_N.npz and outputs_N.npz.
The arrays are in the order of the ONNX model's inputs and outputs.
"""

import importlib
import re
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

_RANDOM_SAMPLES = 2
_MODULE_OF_A_TYPE = re.compile(rb'\\"type\\": \\"([\w.]+)\.\w+\\"')  # The JSON is nested in a JSON string.


def _import_containers(model: Path) -> None:
    """Imports the modules of the program's input and output classes, without which PyTorch can't load it."""
    with zipfile.ZipFile(model) as archive:
        programs = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
    for module in {name for program in programs for name in _MODULE_OF_A_TYPE.findall(program)}:
        with suppress(ImportError):  # PyTorch's own error then names the missing class.
            importlib.import_module(module.decode())


def _arrays(tree: Any) -> list[Any]:
    """Flattens a pytree into NumPy arrays. bfloat16 becomes float32, since NumPy lacks it."""
    tensors = [x.detach().cpu() for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]
    return [(x.float() if x.dtype == torch.bfloat16 else x).numpy() for x in tensors]


def _randomized(x: Any) -> Any:
    """Randomizes a float tensor, since examples are often all zeros. Integers stay: others might be invalid."""
    return torch.randn_like(x) if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def main(model: Path, exported: Path, folder: Path) -> None:
    _import_containers(model)
    program = torch.export.load(model)
    if program.example_inputs is None:
        sys.exit("the file has no example inputs, so its export can't be checked")
    torch.onnx.export(program, (), exported, verbose=False)
    torch.manual_seed(0)
    samples = [program.example_inputs]
    samples += [pytree.tree_map(_randomized, program.example_inputs) for _ in range(_RANDOM_SAMPLES)]
    for number, (arguments, keywords) in enumerate(samples):
        np.savez(folder / f"inputs_{number}.npz", *_arrays((arguments, keywords)))
        with torch.no_grad():
            np.savez(folder / f"outputs_{number}.npz", *_arrays(program.module()(*arguments, **keywords)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
