"""Finds a folder in which tools can keep files between conversions."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """Returns a writable folder in the user's cache, or among the temporary files if the home folder is read-only.

    Returns None if neither can be had.
    """
    for root in (_users_cache, _temporary_cache):
        with suppress(OSError, RuntimeError):  # pathlib raises RuntimeError for a user who has no home folder.
            (folder := root() / name).mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder.absolute()
    return None


def _users_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


def _temporary_cache() -> Path:
    """Anyone can create this name, and cached code is linked into artifacts, so the folder must be private."""
    (folder := Path(tempfile.gettempdir(), f"lowerdeck-cache-{os.getuid()}")).mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")
    return folder
