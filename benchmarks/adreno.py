"""Measures what carries over to an Adreno, and times ResNet-18 beside tinygrad on the OpenCL device at hand.

    .venv/bin/python -m benchmarks.adreno [--tinygrad PYTHON]

PYTHON is an interpreter that has tinygrad and NumPy.
"""

import argparse
import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import converters
from tests.support import networks, opencl
from tests.support.checks import assert_verified, onnx_runtime
from tests.support.models import floats
from tests.support.quantized import quantized_copy

RUNS = 20


def counts(resnet: Path, folder: Path) -> None:
    int8, depthwise = (
        quantized_copy(resnet, (1, 3, 224, 224), "qdq-int8"),
        networks.depthwise_network(folder / "d.onnx"),
    )
    half, dims = {"precision": "fp16"}, {"dims": networks.MINILM_DIMS}
    print("| Model | Launches | MB moved | Peak MB | Error, of what is allowed |\n|---|---|---|---|---|")
    for name, model, options in [
        ("ResNet-18", resnet, {}),
        ("ResNet-18, fp16", resnet, half),
        ("ResNet-18, int8", int8, {}),
        ("Depthwise network", depthwise, {}),
        ("MiniLM, 128 tokens", networks.minilm(), dims),
        ("MiniLM, fp16", networks.minilm(), dims | half),
    ]:
        assert_verified(report := converters.convert(model, "adreno", folder / "out", **options))
        use, error = report.device_use, report.verification.outputs[0].error_ratio
        megabytes = f"{use.bytes_moved / 1e6:.1f} | {use.peak_memory_bytes / 1e6:.1f}"
        print(f"| {name} | {use.launches} | {megabytes} | {error:.1%} |")


def costliest(resnet: Path, folder: Path) -> None:
    """Prints each model's costliest kernels, by their share of the time on the local OpenCL device."""
    print("\n| Model | First | Second | Third |\n|---|---|---|---|")
    for name, model, dims in [
        ("ResNet-18", resnet, {}),
        ("Depthwise network", networks.depthwise_network(folder / "d.onnx"), {}),
        ("MiniLM", networks.minilm(), networks.MINILM_DIMS),
    ]:
        assert_verified(report := converters.convert(model, "adreno", folder, dims=dims, storage="buffer"))
        opencl.build(folder)
        opencl.assert_right(done := opencl.benchmark(folder, runs=RUNS))
        measured = {step: float(time) for time, step in re.findall(r"([0-9.]+) ms +(\S+)", done.stdout)}
        windows, spent = _windows(model), Counter()
        for step in report.kernels:
            window = next((windows[node] for node in step.nodes if node in windows and step.multiply_adds), "")
            spent[f"`{step.kernel}` {window}".strip()] += measured[step.name]
        print(f"| {name} | {' | '.join(f'{x} {time / spent.total():.0%}' for x, time in spent.most_common(3))} |")


def _windows(model: Path) -> dict[str, str]:
    graph = onnx.load(model).graph
    sizes = {tensor.name: "×".join(map(str, tensor.dims[2:])) for tensor in graph.initializer}
    return {node.name: sizes[node.input[1]] for node in graph.node if node.op_type == "Conv"}


def times(resnet: Path, folder: Path, tinygrad: str | None) -> None:
    feeds = {"image": floats(1, 3, 224, 224)}
    print()
    for storage in ("buffer", "image"):
        assert_verified(report := converters.convert(resnet, "adreno", folder, inputs=feeds, storage=storage))
        opencl.build(folder)
        opencl.assert_right(done := opencl.benchmark(folder, runs=RUNS))
        print(f"storage={storage}: {re.search(r'[0-9.]+ ms(?=  whole)', done.stdout)[0]}; {report.verification.engine}")
    if tinygrad:
        np.savez(folder / "sample.npz", **feeds, **onnx_runtime(resnet, feeds))
        command = [tinygrad, Path(__file__).with_name("tinygrad_resnet.py"), resnet, folder / "sample.npz", str(RUNS)]
        subprocess.run(command, env=os.environ | {"DEV": "CL"}, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--tinygrad")
    peer = parser.parse_args().tinygrad
    with tempfile.TemporaryDirectory() as name:
        resnet = networks.resnet18((folder := Path(name)) / "resnet18.onnx")
        counts(resnet, folder)
        costliest(resnet, folder)
        times(resnet, folder, peer)
