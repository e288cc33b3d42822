"""A seccomp filter for what Landlock does not cover."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

try:
    import pyseccomp
except RuntimeError:  # The system has no libseccomp.
    pyseccomp = None

_API_WITH_NOTIFICATIONS = 6  # libseccomp's level for Linux 5.7.
_INT, _SOCKET_KIND = 0xFFFFFFFF, 0xF  # The kernel ignores the other bits of these arguments.
_F_SETOWN_EX, _FIOSETOWN, _SIOCSPGRP = 15, 0x8901, 0x8902
_NEW_LISTENER = 1 << 3
# Landlock guards no metadata. Compilers set modes and times on their own files, so these report success and do nothing.
_IGNORED = "chmod", "fchmod", "fchmodat", "fchmodat2", "utime", "utimes", "futimesat", "utimensat"
_REFUSED = (
    *("connect", "io_uring_setup"),  # io_uring has sockets of its own.
    *("chown", "fchown", "lchown", "fchownat"),
    *(f"{link}{action}xattr" for link in ("", "l", "f") for action in ("set", "remove")),
    *("setsid", "setpgid"),  # The worker ends a job by its process group.
    "pidfd_send_signal",
)
# An old libseccomp may not know these names. System call numbers from 424 on are the same on all architectures.
_NUMBERS = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466}

Rule = tuple[Any, ...]  # A system call, and conditions on its arguments.


def has_seccomp() -> bool:
    return pyseccomp is not None and "\nSeccomp:" in Path("/proc/self/status").read_text()


def has_notifications() -> bool:
    return bool(pyseccomp.get_api() >= _API_WITH_NOTIFICATIONS)


def _has_bits(argument: int, mask: int, value: int) -> Any:
    return pyseccomp.Arg(argument, pyseccomp.MASKED_EQ, mask, value)


def _socket_rules() -> Iterator[Rule]:
    """Refuses all sockets but connection-oriented Unix ones, which NVIDIA's driver creates and need not connect.

    A datagram socket is refused, because it can send without `connect`.
    """
    yield "socket", pyseccomp.Arg(0, pyseccomp.NE, socket.AF_UNIX)
    for call in ("socket", "socketpair"):
        yield from ((call, _has_bits(1, _SOCKET_KIND, kind)) for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW))


def _process_rules() -> Iterator[Rule]:
    """Refuses indirect ways to kill another process: setting its limits, or directing a file's SIGIO to it."""
    yield "prlimit64", pyseccomp.Arg(0, pyseccomp.NE, 0)
    yield from (("fcntl", _has_bits(1, _INT, command)) for command in (fcntl.F_SETOWN, _F_SETOWN_EX))
    yield from (("ioctl", _has_bits(1, _INT, request)) for request in (_FIOSETOWN, _SIOCSPGRP))
    yield "seccomp", _has_bits(1, _NEW_LISTENER, _NEW_LISTENER)  # A listener could overrule that of `signals`.


def _truncation_rules() -> Iterator[Rule]:
    """Refuses truncation without write access. Linux allows that with O_TRUNC, and an old Landlock misses it."""
    yield ("truncate",)
    for call, flags in (("open", 1), ("openat", 2)):
        for access in (os.O_RDONLY, os.O_ACCMODE):
            yield call, _has_bits(flags, os.O_ACCMODE | os.O_TRUNC, access | os.O_TRUNC)


def confine_system_calls(guards_truncation: bool) -> None:
    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    refused = [*((call,) for call in (*_REFUSED, "setxattrat", "removexattrat")), *_socket_rules(), *_process_rules()]
    if guards_truncation:
        refused += _truncation_rules()
        rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "openat2")  # A filter can't read its flags. Callers fall back.
    for call, *conditions in refused:
        rules.add_rule(pyseccomp.ERRNO(errno.EACCES), _NUMBERS.get(call, call), *conditions)
    for call in _IGNORED:
        rules.add_rule(pyseccomp.ERRNO(0), _NUMBERS.get(call, call))
    rules.load()
