"""Logging and database errors, for the commands that open the store."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from alembic.util import CommandError
from pythonjsonlogger.json import JsonFormatter
from sqlalchemy.exc import ArgumentError, DBAPIError

from app.cli import UsageError
from workers.settings import Settings

SUPERVISED = "LOWERDECK_SUPERVISED"  # `serve` sets this for its worker, which then stops when its stdin closes.


@contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except ArgumentError as invalid:
        raise UsageError(f"LOWERDECK_DATABASE_URL: {invalid}") from None
    except DBAPIError as failure:
        raise OSError(f"can't open the database: {failure.orig}") from None
    except CommandError as failure:
        raise OSError(f"the database was written by a newer release of Lowerdeck ({failure})") from None


def start_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty()):
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    else:
        names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(JsonFormatter("%(levelname)s %(name)s %(message)s", rename_fields=names, timestamp=True))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    for package in ("app", "workers"):
        logging.getLogger(package).setLevel(logging.INFO)
