"""Disk space that is held back for deletions: SQLite must write in order to delete, which a full disk would prevent."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_RESERVE_BYTES = 8 << 20  # Twice the size at which SQLite starts its write-ahead log again.


@contextmanager
def reserve_released(data_dir: Path) -> Iterator[None]:
    """Frees the reserve for the block if the disk is nearly full, and afterwards refills it as far as there is room."""
    with (path := data_dir / ".reserve").open("ab", buffering=0) as file:
        if shutil.disk_usage(data_dir).free < _RESERVE_BYTES:
            fcntl.flock(file, fcntl.LOCK_EX)  # Another deletion must not refill it meanwhile.
            file.truncate(0)
        try:
            yield
        finally:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
                missing = max(_RESERVE_BYTES - path.stat().st_size, 0)
                file.write(os.urandom(missing))  # A compressing file system would give zeros no space.
