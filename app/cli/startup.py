"""What `serve` and `worker` share as they start."""

from collections.abc import Iterator
from contextlib import contextmanager

from alembic.util import CommandError
from sqlalchemy.exc import ArgumentError, DBAPIError

from app.cli import UsageError

SUPERVISED = "LOWERDECK_SUPERVISED"  # Set for a worker that `serve` started: it stops when its stdin closes.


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
