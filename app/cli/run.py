import sys
from argparse import Namespace

import converters
from app.cli import Exit
from app.cli.common import show_diagnostics
from app.text import printable
from converters.diagnostics import ConversionError
from converters.engines.isolation import EngineError, EngineUnavailable
from converters.formats.npz import load_arrays, save_arrays


def main(arguments: Namespace) -> Exit:
    try:
        outputs = converters.run(arguments.folder, load_arrays(arguments.inputs))
    except ConversionError as wrong:
        show_diagnostics(wrong.diagnostics)
        return Exit.USAGE
    except EngineError as failure:
        hint = failure.hint if isinstance(failure, EngineUnavailable) else ""
        print(printable(f"lowerdeck run: {failure} {hint}"), file=sys.stderr)
        return Exit.INTERNAL
    save_arrays(arguments.outputs, outputs)
    for name, array in outputs.items():
        print(f"{printable(name)}: {array.dtype} {list(array.shape)}")
    return Exit.OK
