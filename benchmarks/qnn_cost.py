"""Compares Qualcomm's schedule for our graph with its schedule for the untouched file, with equal settings.

    .venv/bin/python -m benchmarks.qnn_cost MODEL.onnx... [--soc SM8650] [--kernels 8]

Each figure is ours ÷ the file's own, and then ours. They are the compiler's counts, and no times. A file that leaves
nodes to the CPU is marked, because those cost it nothing here.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import onnx

import converters
from converters.engines.hexagon.qnn import compile_context
from converters.engines.hexagon.qnn_schedule import totals
from converters.engines.isolation import EngineError
from converters.formats.artifacts import QNN_CONTEXT_MODEL, QNN_MODEL
from converters.targets.hexagon.chips import BY_NAME
from converters.targets.qnn.as_written import bound_dimensions

COLUMNS = {"vector_bytes": 1e6, "matrix_bytes": 1e6, "dram_bytes": 1e6, "ops": 1}


def schedule_of(model, chip, dims):
    """Returns a file's schedule, and how many of its nodes stay on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        wrapper = Path(folder, QNN_CONTEXT_MODEL)
        schedule = compile_context(model, wrapper, chip.arch, chip.number, chip.vtcm_mb, dims)
        nodes = onnx.load(wrapper if wrapper.exists() else model).graph.node
        return schedule, sum(node.op_type != "EPContext" for node in nodes)


def dearest_kernels(schedule, count):
    sizes = Counter()
    for op in schedule:
        sizes[op.kernel] += op.bytes * (op.unit == "vector")
    return ", ".join(f"{kernel} {size / 1e6:.1f}" for kernel, size in sizes.most_common(count))


def compare(model, chip, kernels):
    with tempfile.TemporaryDirectory() as out:
        report = converters.convert(model, "hexagon", out, backend="qnn", soc=chip.name, verify=False)
        if report.errors:
            return f"| {model.stem} | refused: {report.errors[0].message} |"
        ours, _ = schedule_of(Path(out, QNN_MODEL), chip, {})
    try:
        own, on_cpu = schedule_of(model, chip, bound_dimensions(onnx.load(model), report.inputs))
    except EngineError:
        own, on_cpu = [], 0
    cells = []
    for name, unit in COLUMNS.items():
        value, base = getattr(totals(ours), name), getattr(totals(own), name)
        cells.append(f"{f'{value / base:.2f}' if base else 'none'} ({value / unit:,.0f})")
    row = f"| {model.stem}{f', {on_cpu} nodes on the CPU' * bool(on_cpu)} | {' | '.join(cells)} |"
    if kernels:
        row += f"\n    ours: {dearest_kernels(ours, kernels)}\n    file: {dearest_kernels(own, kernels)}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--soc", default="SM8650", choices=BY_NAME)
    parser.add_argument("--kernels", type=int, default=0, help="List so many of the dearest vector kernels, in MB.")
    arguments = parser.parse_args()
    print("| Network | Vector unit (MB) | Matrix unit (MB) | DRAM (MB) | Ops |\n|---|---|---|---|---|")
    for model in arguments.models:
        print(compare(model.resolve(), BY_NAME[arguments.soc], arguments.kernels), flush=True)


if __name__ == "__main__":
    main()
