"""Confines a job's process to its own files and the tools, with no network: it runs code made from an upload.

Landlock guards files. seccomp guards sockets, and whatever the kernel's version of Landlock leaves open.
"""

from workers.confinement import files, system_calls
from workers.confinement.signals import confine_signals
from workers.request import Confinement

_LEAST_ABI = 2  # Under Landlock ABI 1, compilers can't move a file to another folder.
_ABI_WITH_TRUNCATION, _ABI_WITH_SIGNALS = 3, 6


def gaps() -> list[str]:
    """Describes each restriction that this machine can't enforce, and what it lacks for that."""
    abi, found = files.landlock_abi(), []
    if abi < _LEAST_ABI:
        found.append(
            "Jobs can read and change all that the worker's user can: this needs Landlock, of Linux 5.19 or later."
        )
    if not system_calls.has_seccomp():
        abilities = ["use the network", "change any file's permissions"]
        abilities += ["truncate any file"] * (abi < _ABI_WITH_TRUNCATION)
        abilities += ["signal the worker"] * (abi < _ABI_WITH_SIGNALS)
        found.append(f"Jobs can {', '.join(abilities)}: this needs seccomp in the kernel, and the library libseccomp.")
    elif abi < _ABI_WITH_SIGNALS and not system_calls.has_notifications():
        found.append("Jobs can signal the worker: this needs libseccomp 2.5 and Linux 5.7, or later ones.")
    return found


def confine(confinement: Confinement) -> None:
    """Confines this thread and all that it starts, as far as the machine can. Call it before any other thread runs."""
    abi = files.landlock_abi()
    if system_calls.has_seccomp():
        if abi < _ABI_WITH_SIGNALS and system_calls.has_notifications():
            confine_signals()
        system_calls.confine_system_calls(guards_truncation=abi < _ABI_WITH_TRUNCATION)
    if abi >= _LEAST_ABI:
        files.confine_files(confinement)
