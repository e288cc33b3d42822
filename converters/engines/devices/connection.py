"""Runs commands on a device and copies files to and from it, through the user's adb or ssh."""

import shlex
import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar

from converters.diagnostics import Code, ConversionError, error

Done = subprocess.CompletedProcess[bytes]


def unavailable(message: str, hint: str) -> ConversionError:
    return ConversionError(error(Code.DEVICE_UNAVAILABLE, message, hint))


def output_tail(done: Done) -> str:
    return " ".join((done.stderr or done.stdout or b"").decode(errors="replace").split())[-1000:]


class DeviceConnection(ABC):
    """A connection to a device. The methods raise ConversionError if the device can't be reached."""

    program: ClassVar[str]
    hint: ClassVar[str]

    @abstractmethod
    def shell(self, command: str) -> Done:
        """Runs a command on the device. The command's own failure does not raise."""

    @abstractmethod
    def push(self, file: Path, place: str) -> None: ...

    @abstractmethod
    def pull(self, place: str, file: Path) -> None: ...

    def answer(self, command: str) -> str:
        """Runs a command and returns its output. Raises ConversionError if it fails."""
        return self._checked(self.shell(command)).stdout.decode(errors="replace").strip()

    def _call(self, *arguments: str, stdin: IO[bytes] | None = None, stdout: IO[bytes] | None = None) -> Done:
        try:
            return subprocess.run(
                [self.program, *arguments],
                stdin=stdin or subprocess.DEVNULL,
                stdout=stdout or subprocess.PIPE,
                stderr=subprocess.PIPE,
                check=False,
            )
        except FileNotFoundError:
            raise unavailable(f"{self.program} is not installed.", "Install it, and put it on the PATH.") from None

    def _checked(self, done: Done) -> Done:
        if done.returncode:
            raise unavailable(f"{self.program} failed: {output_tail(done)}", self.hint)
        return done


@dataclass(frozen=True)
class Adb(DeviceConnection):
    serial: str  # Empty for the only device.

    program = "adb"
    hint = "`adb devices` must list it as `device`. If there are several, pass --device adb:SERIAL."

    def _adb(self, *arguments: str) -> Done:
        return self._call(*(["-s", self.serial] if self.serial else []), *arguments)

    def shell(self, command: str) -> Done:
        done = self._adb("shell", command)
        if done.returncode:  # The exit status doesn't tell adb's failures from the command's.
            self._checked(self._adb("get-state"))
        return done

    def push(self, file: Path, place: str) -> None:
        self._checked(self._adb("push", str(file.resolve()), place))

    def pull(self, place: str, file: Path) -> None:
        self._checked(self._adb("pull", place, str(file.resolve())))


@dataclass(frozen=True)
class Ssh(DeviceConnection):
    host: str

    program = "ssh"
    hint = "`ssh HOST true` must work without a prompt: use a key, and log in once to accept the host key."
    _OWN_FAILURE = 255

    def _arguments(self, command: str) -> list[str]:
        """Returns ssh's arguments. The command runs under sh, since the login shell may be any shell."""
        options = ["-T", "-oBatchMode=yes", "-oConnectTimeout=15", "-oServerAliveInterval=15"]
        return [*options, "--", self.host, shlex.join(["sh", "-c", command])]

    def shell(self, command: str) -> Done:
        done = self._call(*self._arguments(command))
        return self._checked(done) if done.returncode == self._OWN_FAILURE else done

    def push(self, file: Path, place: str) -> None:
        with file.open("rb") as content:
            self._checked(self._call(*self._arguments(f"cat > {shlex.quote(place)}"), stdin=content))

    def pull(self, place: str, file: Path) -> None:
        with file.open("wb") as content:
            self._checked(self._call(*self._arguments(f"cat {shlex.quote(place)}"), stdout=content))


def connection_to(device: str) -> DeviceConnection:
    """Parses adb, adb:SERIAL or ssh:HOST. Raises ValueError for anything else."""
    kind, _, name = device.partition(":")
    if kind == "adb":
        return Adb(name)
    if kind == "ssh" and name:
        return Ssh(name)
    raise ValueError(f'"{device}" is not a device: give adb, adb:SERIAL or ssh:HOST')
