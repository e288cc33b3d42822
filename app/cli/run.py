from argparse import Namespace

import converters
from app.cli import Exit
from app.cli.common import running_a_bundle
from app.text import printable
from converters.formats.npz import load_arrays, save_arrays


@running_a_bundle
def main(arguments: Namespace) -> Exit:
    outputs = converters.run(arguments.folder, load_arrays(arguments.inputs))
    save_arrays(arguments.outputs, outputs)
    for name, array in outputs.items():
        print(f"{printable(name)}: {array.dtype} {list(array.shape)}")
    return Exit.OK
