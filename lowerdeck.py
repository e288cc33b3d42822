"""Starts the `lowerdeck` command with its own `app`, `workers` and `converters`, whatever else has those names."""

import sys
from pathlib import Path


def main() -> int:
    sys.path.insert(0, str(Path(__file__).parent))  # PYTHONPATH comes before the packages that are installed.
    from app.cli import main as run

    return run()


if __name__ == "__main__":
    sys.exit(main())
