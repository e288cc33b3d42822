"""Runs in the user's Python, which has PyTorch and need not have this project: exporter.py MODEL ONNX FOLDER.

It writes the ONNX file, and into the folder what PyTorch computes for some inputs: inputs_N.npz and outputs_N.npz, with
the arrays in the order of the ONNX model's.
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
_MODULE_OF_A_TYPE = re.compile(rb'\\"type\\": \\"([\w.]+)\.\w+\\"')  # In JSON that is a string of other JSON.


def _import_containers(model: Path) -> None:
    """PyTorch loads a program only once the classes that hold its inputs and outputs are known, as in transformers."""
    with zipfile.ZipFile(model) as archive:
        programs = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
    for module in {name for program in programs for name in _MODULE_OF_A_TYPE.findall(program)}:
        with suppress(ImportError):  # PyTorch then names the class.
            importlib.import_module(module.decode())


def _arrays(tree: Any) -> list[Any]:
    """NumPy has no bfloat16."""
    tensors = [x.detach().cpu() for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]
    return [(x.float() if x.dtype == torch.bfloat16 else x).numpy() for x in tensors]


def _varied(x: Any) -> Any:
    """An example is often all zeros. Integers stay, since only the example says which are valid."""
    return torch.randn_like(x) if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def main(model: Path, exported: Path, folder: Path) -> None:
    _import_containers(model)
    program = torch.export.load(model)
    if program.example_inputs is None:
        sys.exit("the file has no example inputs, so its export can't be checked")
    torch.onnx.export(program, (), exported, verbose=False)
    torch.manual_seed(0)
    samples = [program.example_inputs]
    samples += [pytree.tree_map(_varied, program.example_inputs) for _ in range(_RANDOM_SAMPLES)]
    for number, (arguments, keywords) in enumerate(samples):
        np.savez(folder / f"inputs_{number}.npz", *_arrays((arguments, keywords)))
        with torch.no_grad():
            np.savez(folder / f"outputs_{number}.npz", *_arrays(program.module()(*arguments, **keywords)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
