"""Starts the job's process before anything else is imported, so that both processes load in parallel."""

import gc
import os
from argparse import Namespace
from contextlib import ExitStack, closing

from app.cli import Exit
from workers.launcher import JobLauncher


def main(arguments: Namespace) -> Exit:
    with ExitStack() as stack:
        launcher = None
        if not arguments.server:
            launcher = stack.enter_context(closing(JobLauncher(os.environ, [arguments.target], for_one_job=True)))
        gc.disable()  # Imports make no garbage.
        from app.cli.converting import convert

        gc.freeze()
        gc.enable()
        return convert(arguments, launcher)
