import tempfile
from argparse import Namespace
from pathlib import Path

import converters
from app.cli import Exit
from converters.example import example_model
from converters.targets import TARGETS


def main(_: Namespace) -> Exit:
    """An engine counts as present only if it has just run a converted model with the right result."""
    broken = False
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, "example.onnx")).write_bytes(example_model().SerializeToString())
        for name in TARGETS:
            report = converters.convert(model, name, Path(folder, name))
            check = report.verification
            if check.status == "passed":
                print(f"{name:10} ok       {check.engine}, against {check.reference}")
                continue
            broken |= report.status == "failed"
            print(f"{name:10} {'broken' if report.status == 'failed' else 'missing'}")
            for found in report.diagnostics:
                print(f"{'':10} {found.message} {found.hint or ''}")
    if broken:
        print("Installing again (`make install`) restores the engines that come as Python packages.")
    return Exit.INTERNAL if broken else Exit.OK
