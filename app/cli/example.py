from argparse import Namespace

from app.cli import Exit, UsageError
from app.example import example_model


def main(arguments: Namespace) -> Exit:
    data = example_model().SerializeToString()
    if arguments.path.exists() and arguments.path.read_bytes() != data:
        raise UsageError(f"{arguments.path} exists already; give another path")
    arguments.path.write_bytes(data)
    print(arguments.path)
    return Exit.OK
