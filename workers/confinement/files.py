"""The Landlock rules: which files a job may read, and which it may change."""

import os
import site
import sys
from collections.abc import Iterator
from pathlib import Path

from py_landlock import AccessFs, Landlock, LandlockError, get_abi_version

import converters
from converters.engines.mesa import MESA_FOLDER
from workers.request import Confinement

_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share"),
    *("/usr/local/lib", "/usr/local/cuda", "/opt/rocm", "/opt/intel"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/OpenCL", "/proc", "/sys"),
)
_SEARCH_PATHS = "PATH", "LD_LIBRARY_PATH", "OCL_ICD_VENDORS", "OCL_ICD_FILENAMES", "OPENCL_VENDOR_PATH"
_DEVICES = "null", "zero", "random", "urandom", "nvidia*", "dri", "kfd", "kgsl*", "dxg"

_READ = AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.EXECUTE
_CHANGE = AccessFs.WRITE_FILE | AccessFs.TRUNCATE
# No symbolic links: the worker would follow one when it stores the results.
_MAKE = AccessFs.MAKE_REG | AccessFs.MAKE_DIR | AccessFs.REMOVE_FILE | AccessFs.REMOVE_DIR | AccessFs.REFER
_FILE_RIGHTS = AccessFs.READ_FILE | AccessFs.EXECUTE | _CHANGE | AccessFs.IOCTL_DEV


def landlock_abi() -> int:
    """Returns the kernel's Landlock ABI version, or 0 if it has no Landlock."""
    try:
        return get_abi_version()
    except LandlockError:
        return 0


def _tools() -> Iterator[Path]:
    """Yields the paths that every job may read. A checkout's root is left out, since it may hold users' files."""
    project = Path(converters.__file__).parents[1]
    yield from (project / "converters", project / "workers", Path(sys.executable), Path(sys.prefix, "pyvenv.cfg"))
    yield MESA_FOLDER
    yield from map(Path, (*_SYSTEM, f"{sys.base_prefix}/lib", *site.getsitepackages(), site.getusersitepackages()))
    listed = [*sys.path, *(x for name in _SEARCH_PATHS for x in os.environ.get(name, "").split(os.pathsep))]
    yield from (path for path in map(Path, listed) if path.is_absolute() and path != project)


def confine_files(confinement: Confinement) -> None:
    rules = Landlock(strict=False)

    def allow(path: Path, access: AccessFs) -> None:
        if os.access(path, os.F_OK):
            rules.add_path_rule(path, access=access if path.is_dir() else access & _FILE_RIGHTS)

    for path in _tools():
        if not any(private.is_relative_to(path.resolve()) for private in confinement.private):
            allow(path, _READ)
    allow(Path(converters.__file__).parents[1], AccessFs.READ_DIR)  # Python lists it to find the packages.
    for path in (device for pattern in _DEVICES for device in Path("/dev").glob(pattern)):
        allow(path, _READ | _CHANGE | AccessFs.IOCTL_DEV)
    for path in confinement.readable:
        allow(path, _READ)
    for path in confinement.writable:
        allow(path, _READ | _CHANGE | _MAKE)
    rules.apply()
