"""Finds the user's Python that has PyTorch, and runs our exporters in it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error

PYTHON_VARIABLE = "LOWERDECK_TORCH_PYTHON"

_HAS_PACKAGES = "import importlib.util as u, sys; raise SystemExit(not all(map(u.find_spec, sys.argv[1:])))"
_HERE = Path(__file__).parent


def python_with(packages: list[str], subject: str) -> str:
    """Returns the first Python that has these packages, which `subject` needs. Raises ConversionError."""
    chosen = os.environ.get(PYTHON_VARIABLE)
    for found in filter(None, map(shutil.which, [chosen] if chosen else [sys.executable, "python", "python3"])):
        command = [python := str(Path(found).absolute()), "-c", _HAS_PACKAGES, *packages]
        if subprocess.run(command, cwd=_HERE, capture_output=True, check=False).returncode == 0:
            return python
    names = f"{', '.join(packages[:-1])} and {packages[-1]}"
    lack = f"{chosen} does not have them all" if chosen else "no Python on the PATH has them all"
    message = f"{subject} needs the packages {names}, and {lack}."
    install = f"pip install {' '.join(packages)}"
    hint = f"Run `{install}` in another environment than Lowerdeck's, and set {PYTHON_VARIABLE} to its Python."
    raise ConversionError(error(Code.MISSING_EXTRA, message, hint))


def run_exporter(command: list[str | Path], failure: str, hint: str) -> str:
    """Returns what the command printed. Raises ConversionError, whose message starts with `failure`."""
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        cause = f"it was ended by signal {-done.returncode}, perhaps for lack of memory." if done.returncode < 0 else ""
        raise ConversionError(error(Code.EXPORT_FAILED, f"{failure}: {cause or _first_error(done.stderr)}", hint))
    return done.stdout


def _first_error(said: str) -> str:
    """Extracts the first error from a traceback, since the later ones only wrap it."""
    found = re.search(r"\w+Error: .*", said)
    return (found[0] if found else said.strip().rpartition("\n")[2] or "it printed no error")[:600]
