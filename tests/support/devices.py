"""This machine as a user's device: a real sshd and a real adbd, on loopback."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.servers import free_port, until

ADBD = Path(sys.prefix, "adbd")  # scripts/install.sh unpacks it.

# adbd asks for no key here, and would listen on every interface and on vsock.
ONLY_LOOPBACK = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <sys/un.h>
int bind(int file, __CONST_SOCKADDR_ARG given, socklen_t length) {
    int (*real)(int, const void *, socklen_t) = dlsym(RTLD_NEXT, "bind");
    const int family = given.__sockaddr__->sa_family;
    if (family == AF_UNIX) return real(file, given.__sockaddr__, length);
    if (family != AF_INET6) return errno = EACCES, -1;
    struct sockaddr_in6 own = {AF_INET6, given.__sockaddr_in6__->sin6_port};
    own.sin6_addr.s6_addr32[2] = htonl(0xFFFF), own.sin6_addr.s6_addr32[3] = htonl(INADDR_LOOPBACK);
    return real(file, &own, sizeof own);
}
"""


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def _is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def _serving(command, port, environment=None):
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            until(lambda: _is_listening(port), 20)
            yield
        finally:
            process.terminate()


@contextmanager
def ssh_board(folder, environment):
    """Runs an sshd whose programs get `environment`. Yields the client's environment, in which `ssh board` logs in."""
    port = free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    variables = " ".join(f'"{name}={value}"' for name, value in environment.items())
    server = [f"ListenAddress 127.0.0.1:{port}", f"HostKey {folder}/host", f"AuthorizedKeysFile {folder}/user.pub"]
    server += ["StrictModes no", "PidFile none", "UsePAM yes", "PasswordAuthentication no", f"SetEnv {variables}"]
    (folder / "sshd_config").write_text("\n".join(server))
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    client = ["Host board", "HostName 127.0.0.1", f"Port {port}", f"User {getpass.getuser()}"]
    client += [f"IdentityFile {folder}/user", f"UserKnownHostsFile {folder}/known"]
    (folder / "config").write_text("\n".join([*client, "Host off", "HostName 127.0.0.1", f"Port {free_port()}"]))
    # ssh finds its settings by the password file, and not by HOME.
    write_program(folder / "bin/ssh", f'exec {shutil.which("ssh")} -F {shlex.quote(str(folder / "config"))} "$@"')
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with _serving(["/usr/sbin/sshd", "-D", "-f", folder / "sshd_config"], port):
        yield os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}


@contextmanager
def adb_device(folder, environment):
    """Runs an adbd whose programs get `environment`. Yields its serial number and the client's environment."""
    port, server_port = free_port(), free_port()
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "loopback.so"]
    subprocess.run(command, input=ONLY_LOOPBACK, text=True, check=True)
    loader = next(ADBD.glob("usr/lib/*-linux-gnu/ld-linux*"))
    daemon = [loader, "--library-path", f"{loader.parent}:{loader.parent}/android", "--preload", folder / "loopback.so"]
    daemon.append(ADBD / "usr/lib/android-sdk/platform-tools/adbd")
    users = os.environ | {"HOME": str(folder), "ANDROID_ADB_SERVER_PORT": str(server_port)}
    users |= {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")}
    users |= {"ADB_LOCAL_TRANSPORT_MAX_PORT": "5553", "ADB_MDNS": "0"}  # adb must not scan for other devices.
    with (
        _serving(daemon, port, os.environ | environment | {"ADBD_PORT": str(port)}),
        _serving(["adb", "nodaemon", "server"], server_port, users),
    ):
        for arguments in ["connect", f"127.0.0.1:{port}"], ["-s", f"127.0.0.1:{port}", "wait-for-device"]:
            subprocess.run(["adb", *arguments], env=users, check=True, capture_output=True, timeout=30)
        yield f"127.0.0.1:{port}", users
