"""Counts the packets of the Hexagon kernels under qemu-hexagon, beside other builds of the same work.

    .venv/bin/python -m benchmarks.hexagon [--tvm PYTHON]

PYTHON is an interpreter that has the apache-tvm wheel. Packets know nothing of stalls or caches: they are no time.
"""

import argparse
import io
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import converters
from converters.engines.bundle import artifact_type
from converters.engines.hexagon import emulator, toolchain
from converters.ir import TensorType
from converters.loops.buffers import Buffer
from converters.loops.program import Program, Step
from converters.manifest import Manifest
from converters.targets.c_bundle import ChecksummedWeights
from converters.targets.hexagon import source
from tests.support import networks
from tests.support.checks import assert_verified
from tests.support.models import Net, floats, integers
from tests.support.quantized import grid, quantized_copy, real

HERE = Path(__file__).parent
ARCH = "v68"
OTHER_BUILDS = {
    "auto-vectorized": ["-DMODEL_PLAIN_C", "-O3", "-mllvm", "-hexagon-autohvx"],
    "scalar": ["-DMODEL_PLAIN_C"],
}


def measure(model: Path, feeds: dict, scratch: Path):
    """Returns the report, and each build's packets by step. Every build must give the same bits."""
    out = Path(tempfile.mkdtemp(dir=scratch))  # The other builds change the bundle, so no conversion would replace it.
    assert_verified(report := converters.convert(model, "hexagon", out, inputs=feeds, arch=ARCH))
    arguments = out / "weights.bin", list(feeds.values()), list(map(artifact_type, report.outputs))
    expected, packets = emulator.emulate(out / "runner", *arguments)
    counts = {"HVX": np.array(packets)}
    for name, flags in OTHER_BUILDS.items():
        toolchain.build_for_hexagon(out, out, ARCH, flags)
        results, packets = emulator.emulate(out / "runner", *arguments)
        np.testing.assert_equal(results, expected)
        counts[name] = np.array(packets)
    return report, counts


def row(label: str, cells: list[str]) -> None:
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def network(label: str, model: Path, size: int, out: Path, kernels: list[str]) -> None:
    shape = (1, 3, size, size)
    report, counts = measure(quantized_copy(model, shape, "qdq-int8"), {"image": floats(*shape)}, out)
    row(f"{label}, all of it, M packets", [f"{packets.sum() / 1e6:.2f}" for packets in counts.values()])
    work = np.array([step.multiply_adds for step in report.kernels])
    for kernel in kernels:
        chosen = np.array([step.kernel == kernel for step in report.kernels])
        cells = [f"{work[chosen].sum() / packets[chosen].sum():.1f}" for packets in counts.values()]
        each = work[chosen] / counts["HVX"][chosen]
        row(
            f"{label}, `{kernel}`, multiply-adds a packet",
            [f"{cells[0]} ({each.min():.0f} to {each.max():.0f})", *cells[1:]],
        )


def elementwise(op: str, out: Path) -> None:
    net, size = Net(), 1_000_000
    operands = [
        real(net, integers("int8", size, seed=i), 0.02 + i / 100, 5 - 9 * i) for i in range(1 if op == "Tanh" else 2)
    ]
    model = net.save(out / "op.onnx", net.QuantizeLinear(getattr(net, op)(*operands), *grid(0.04, 3)))
    totals = [packets.sum() for packets in measure(model, net.feeds, out)[1].values()]
    cells = [f"{size / total:.2f}" for total in totals]
    row(f"{op} of 1 M elements, elements a packet", [f"{cells[0]} ({totals[-1] / totals[0]:.0f}× scalar)", *cells[1:]])


def against_tvm(python: str, out: Path, side: int = 28, channels: int = 128) -> None:
    script = [python, HERE / "tvm_convolution.py", out, str(side), str(channels)]
    version = subprocess.check_output(script, text=True).strip()
    image, weights = integers("int8", side + 2, side + 2, channels), integers("int8", 3, 3, channels, channels)
    expected = sum(image[y : y + side, x : x + side].astype(float) @ weights[y, x] for y in range(3) for x in range(3))
    work, sums = expected.size * 9 * channels, TensorType(np.dtype("int32"), expected.shape)

    net = Net()
    x = net.Transpose(real(net, image[None, 1:-1, 1:-1], 0.02, 3), perm=[0, 3, 1, 2])
    y = net.Conv(x, net.DequantizeLinear(weights.transpose(3, 2, 0, 1), *grid(0.001, 0)), pads=[1] * 4)
    model = net.save(out / "conv.onnx", net.QuantizeLinear(net.Transpose(y, perm=[0, 2, 3, 1]), *grid(0.1, 0)))
    label = f"One 3×3 convolution, {side}×{side}×{channels}"
    row(
        f"{label}, multiply-adds a packet",
        [f"{work / packets.sum():.1f}" for packets in measure(model, net.feeds, out)[1].values()],
    )

    inputs = {name: Buffer(name, TensorType(x.dtype, x.shape), "input") for name, x in (("x", image), ("w", weights))}
    result = Buffer("y", sums, "output")
    program = Program(inputs, {"y": result}, [Step("tvm", "tvm", (), result)])
    (out / "model.h").write_text(
        source.model_header(program, Manifest(target="hexagon"), ChecksummedWeights(io.BytesIO()))
    )
    shutil.copy(HERE / "tvm_shim.c", out / "model.c")
    (out / "weights.bin").write_bytes(b"")
    for schedule in ("vectorized", "default"):
        toolchain.build_for_hexagon(out, out, ARCH, objects=[str(out / f"{schedule}.o")])
        (actual,), (packets,) = emulator.emulate(out / "runner", out / "weights.bin", [image, weights], [sums])
        np.testing.assert_array_equal(actual, expected)
        row(f"The same from TVM {version}, {schedule} schedule", [f"{work / packets:.1f}", "", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tvm", metavar="PYTHON")
    tvm = parser.parse_args().tvm
    print(f"| Work | HVX | {' | '.join(OTHER_BUILDS)} |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        for op in ("Mul", "Sub", "Tanh"):
            elementwise(op, out)
        if tvm:
            against_tvm(tvm, out)
        network(
            "ResNet-18",
            networks.resnet18(out / "resnet18.onnx"),
            224,
            out,
            ["hvx_conv_3x3", "hvx_conv_1x1", "hvx_conv_7x7"],
        )
        network(
            "Depthwise network",
            networks.depthwise_network(out / "depthwise.onnx"),
            96,
            out,
            ["hvx_depthwise_3x3", "hvx_conv_1x1"],
        )


if __name__ == "__main__":
    main()
