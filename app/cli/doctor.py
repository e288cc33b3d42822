import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import converters
from app.cli import Exit
from app.example import example_model
from converters.engines.mesa import INSTALL_MESA, Mesa
from converters.targets import TARGETS
from workers.confinement import gaps

_ROUTES: list[tuple[str, str, dict[str, Any]]] = [(name, name, {}) for name in TARGETS]
_ROUTES.append(("hexagon/qnn", "hexagon", {"backend": "qnn"}))


def _show_confinement() -> None:
    if missing := gaps():
        print(f"{'confinement':12} missing")
        for gap in missing:
            print(f"{'':12} {gap}")
    else:
        print(f"{'confinement':12} ok       jobs can reach only their own files and the tools, and no network")


def _show_mesa() -> None:
    if Mesa.installed():
        print(f"{'adreno/mesa':12} ok       reports give each kernel's registers, waves and spills")
    else:
        print(f"{'adreno/mesa':12} missing")
        print(f"{'':12} Optional. It reports registers and spills, and verifies arithmetic=half. {INSTALL_MESA}")


def main(_: Namespace) -> Exit:
    """Converts the example for every target. An engine is ok only if it runs that model with the right result."""
    broken = False
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, "example.onnx")).write_bytes(example_model().SerializeToString())
        for name, target, options in _ROUTES:
            report = converters.convert(model, target, Path(folder, name), **options)
            check = report.verification
            if report.status == "succeeded":
                print(f"{name:12} ok       {check.engine}, against {check.reference}")
                continue
            is_broken = not report.is_unverified
            broken |= is_broken
            print(f"{name:12} {'broken' if is_broken else 'missing'}")
            for found in report.errors:
                print(f"{'':12} {found.message} {found.hint or ''}")
    _show_mesa()
    _show_confinement()
    if broken:
        print("Run `make install` again to restore the engines that come as Python packages.")
    return Exit.INTERNAL if broken else Exit.OK
