from argparse import Namespace
from functools import partial

import converters
from app.cli import Exit
from app.cli.common import running_a_bundle
from app.text import printable
from converters.delivery.output_file import OutputFile
from converters.formats.npz import load_arrays, save_arrays


@running_a_bundle
def main(arguments: Namespace) -> Exit:
    file = OutputFile(arguments.outputs, [arguments.inputs])
    outputs = converters.run(arguments.folder, load_arrays(arguments.inputs))
    file.save(partial(save_arrays, arrays=outputs))
    for name, array in outputs.items():
        print(f"{printable(name)}: {array.dtype} {list(array.shape)}")
    return Exit.OK
