from argparse import Namespace
from functools import partial

from app.cli import Exit
from app.cli.common import running_a_bundle, show_diagnostics
from app.text import printable
from converters.delivery.output_file import OutputFile
from converters.delivery.output_folder import reading
from converters.formats.npz import save_arrays
from converters.pipeline.running import run_bundle


@running_a_bundle
def main(arguments: Namespace) -> Exit:
    file = OutputFile(arguments.outputs, [arguments.inputs])
    with reading(arguments.folder):
        outputs, warnings = run_bundle(arguments.folder, arguments.inputs, arguments.entry)
    show_diagnostics(warnings)
    file.save(partial(save_arrays, arrays=outputs))
    for name, array in outputs.items():
        print(f"{printable(name)}: {array.dtype} {list(array.shape)}")
    return Exit.OK
