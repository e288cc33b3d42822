"""Counts what exported networks cost on our own kernels: Hexagon's packets, quantized, and Adreno's launches, in float.

    .venv/bin/python -m benchmarks.architectures MODEL.onnx... [--quantize int8]

Each model has its samples beside it, as MODEL.npz. Both artifacts are verified. Neither count is a time.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import converters
from tests.support.checks import assert_verified

SAMPLES = 2


def row(model: Path, quantize: str) -> str:
    inputs = {name: x[:SAMPLES] for name, x in np.load(model.with_suffix(".npz")).items()}
    options = {"inputs": inputs, "quantize": quantize, "min_snr_db": -10, "emulation_seconds": 600}
    with tempfile.TemporaryDirectory() as out:
        assert_verified(hexagon := converters.convert(model, "hexagon", Path(out, "hexagon"), **options))
        assert_verified(adreno := converters.convert(model, "adreno", Path(out, "adreno"), inputs=inputs))
    packets, launches = Counter(), Counter(step.kernel for step in adreno.kernels)
    for step in hexagon.kernels:
        packets[step.kernel] += step.packets
    cells = [
        f"{packets.total() / 1e3:,.0f}",
        f"{sum(step.multiply_adds for step in hexagon.kernels) / packets.total():.0f}",
        ", ".join(f"`{name}` {count / packets.total():.0%}" for name, count in packets.most_common(2)),
        f"{launches.total()} ({launches['loops']})",
    ]
    return f"| {model.stem} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--quantize", default="int8")
    arguments = parser.parse_args()
    print(
        "| Network | Thousand packets | Multiply-adds a packet | Costliest | Launches (generic) |\n" + "|---" * 5 + "|"
    )
    for model in arguments.models:
        print(row(model, arguments.quantize), flush=True)


if __name__ == "__main__":
    main()
