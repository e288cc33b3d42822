"""Keeps a job from signalling other processes, on kernels whose Landlock can't.

A job must be able to end its own helpers, and a seccomp filter can't tell those from other processes. So the kernel
asks a supervisor process about each signal.
"""

import ctypes
import errno
import os
import re
import select
from contextlib import suppress
from pathlib import Path
from typing import Any

from workers.confinement.system_calls import pyseccomp

_SENDING = "kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"  # Each takes its target first.
_CONTINUE = 1  # SECCOMP_USER_NOTIF_FLAG_CONTINUE


def _belongs_to(job: int, target: int) -> bool:
    """True if a process or thread is the job or a descendant. A process group (an id of 0 or less) never is."""
    with suppress(OSError):
        while target > 1:
            status = Path(f"/proc/{target}/status").read_text(errors="replace")
            process, parent = map(int, re.findall(r"^(?:Tgid|PPid):\s*(\d+)$", status, re.MULTILINE))
            if process in (job, os.getpid()):
                return process == job
            target = parent
    return False


def _supervise(rules: Any, listener: int, job: int, job_handle: int) -> None:
    while job_handle not in select.select([listener, job_handle], [], [])[0]:
        with suppress(OSError):  # The sender ended meanwhile.
            asked = rules.receive_notify()
            is_allowed = _belongs_to(job, ctypes.c_int(asked.syscall_args[0]).value)
            error, flags = (0, _CONTINUE) if is_allowed else (-errno.EPERM, 0)
            rules.respond_notify(pyseccomp.NotificationResponse(error, flags, asked.id, 0))


def _listener() -> int:
    """Finds the file descriptor of the filter's notifications, which pyseccomp does not expose."""
    links = (link for link in list(Path("/proc/self/fd").iterdir()) if link.is_symlink())
    return next(int(link.name) for link in links if "seccomp notify" in str(link.readlink()))


def confine_signals() -> None:
    rules, job = pyseccomp.SyscallFilter(pyseccomp.ALLOW), os.getpid()
    for call in _SENDING:
        rules.add_rule(pyseccomp.NOTIFY, call)
    rules.load()
    listener, job_handle = _listener(), os.pidfd_open(job)
    if os.fork() == 0:
        try:
            _supervise(rules, listener, job, job_handle)
        finally:
            os._exit(0)
    os.close(listener)
    os.close(job_handle)
