"""Confines a job's process to its own files and the tools, with no network. It runs code made from an upload.

Landlock guards files, and processes outside the job. It knows only TCP, so a seccomp filter guards sockets.
"""

import errno
import os
import site
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from py_landlock import AccessFs, Landlock, LandlockError, get_abi_version

import converters
from converters.engines.mesa import MESA_FOLDER
from workers.request import Confinement

try:
    import pyseccomp
except RuntimeError:  # The system has no libseccomp.
    pyseccomp = None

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
_OF_A_FILE = AccessFs.READ_FILE | AccessFs.EXECUTE | _CHANGE | AccessFs.IOCTL_DEV
_LEAST_ABI = 2  # Under the first, compilers can't move a file to another folder.


def _has_landlock() -> bool:
    try:
        return get_abi_version() >= _LEAST_ABI
    except LandlockError:
        return False


def _has_seccomp() -> bool:
    return pyseccomp is not None and "\nSeccomp:" in Path("/proc/self/status").read_text()


def gaps() -> list[str]:
    """What this machine can't keep a job from, and what it lacks."""
    found = []
    if not _has_landlock():
        found.append("Jobs can read all that the worker's user can: this needs Landlock, of Linux 5.19 or later.")
    if not _has_seccomp():
        found.append("Jobs can use the network: this needs seccomp in the kernel, and the library libseccomp.")
    return found


def _tools() -> Iterator[Path]:
    """Of a checkout, only the packages: settings and users' files may lie beside them."""
    project = Path(converters.__file__).parents[1]
    yield from (project / "converters", project / "workers", Path(sys.executable), Path(sys.prefix, "pyvenv.cfg"))
    yield MESA_FOLDER
    yield from map(Path, (*_SYSTEM, f"{sys.base_prefix}/lib", *site.getsitepackages(), site.getusersitepackages()))
    listed = [*sys.path, *(x for name in _SEARCH_PATHS for x in os.environ.get(name, "").split(os.pathsep))]
    yield from (path for path in map(Path, listed) if path.is_absolute() and path != project)


def _confine_files(confinement: Confinement) -> None:
    rules = Landlock(strict=False)

    def allow(path: Path, access: AccessFs) -> None:
        if os.access(path, os.F_OK):
            rules.add_path_rule(path, access=access if path.is_dir() else access & _OF_A_FILE)

    for path in _tools():
        if not any(private.is_relative_to(path.resolve()) for private in confinement.private):
            allow(path, _READ)
    allow(Path(converters.__file__).parents[1], AccessFs.READ_DIR)  # For Python to find the packages.
    for path in (device for pattern in _DEVICES for device in Path("/dev").glob(pattern)):
        allow(path, _READ | _CHANGE | AccessFs.IOCTL_DEV)
    for path in confinement.readable:
        allow(path, _READ)
    for path in confinement.writable:
        allow(path, _READ | _CHANGE | _MAKE)
    rules.apply()


def _confine_sockets() -> None:
    """NVIDIA's driver must be able to make a Unix socket, but it need not connect."""
    rules, refuse = pyseccomp.SyscallFilter(pyseccomp.ALLOW), pyseccomp.ERRNO(errno.EACCES)
    rules.add_rule(refuse, "socket", pyseccomp.Arg(0, pyseccomp.NE, socket.AF_UNIX))
    for call in ("connect", "io_uring_setup"):  # io_uring has sockets of its own.
        rules.add_rule(refuse, call)
    rules.load()


def confine(confinement: Confinement) -> None:
    """As far as the machine can. It holds for this thread and all that it starts, so call it before any other."""
    if _has_seccomp():
        _confine_sockets()
    if _has_landlock():
        _confine_files(confinement)
