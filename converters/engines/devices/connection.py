"""A shell on the device, and files to and from it, through the user's own adb or ssh."""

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


def last_words(done: Done) -> str:
    return " ".join((done.stderr or done.stdout or b"").decode(errors="replace").split())[-1000:]


class Connection(ABC):
    """Its methods raise ConversionError if the device is out of reach."""

    program: ClassVar[str]
    hint: ClassVar[str]

    @abstractmethod
    def shell(self, command: str) -> Done:
        """The command may have failed."""

    @abstractmethod
    def push(self, file: Path, place: str) -> None: ...

    @abstractmethod
    def pull(self, place: str, file: Path) -> None: ...

    def answer(self, command: str) -> str:
        """What a command prints, which must not fail."""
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
            raise unavailable(f"{self.program} failed: {last_words(done)}", self.hint)
        return done


@dataclass(frozen=True)
class Adb(Connection):
    serial: str  # Empty for the only device.

    program = "adb"
    hint = "`adb devices` must list it as `device`. With several, give --device adb:SERIAL."

    def _adb(self, *arguments: str) -> Done:
        return self._call(*(["-s", self.serial] if self.serial else []), *arguments)

    def shell(self, command: str) -> Done:
        done = self._adb("shell", command)
        if done.returncode:  # Its own failures look like the command's.
            self._checked(self._adb("get-state"))
        return done

    def push(self, file: Path, place: str) -> None:
        self._checked(self._adb("push", str(file.resolve()), place))

    def pull(self, place: str, file: Path) -> None:
        self._checked(self._adb("pull", place, str(file.resolve())))


@dataclass(frozen=True)
class Ssh(Connection):
    host: str

    program = "ssh"
    hint = "`ssh HOST true` must work without asking anything: use a key, and log in once to accept the host's."
    _OWN_FAILURE = 255

    def _arguments(self, command: str) -> list[str]:
        """The login shell may be of any kind."""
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


def connection_to(device: str) -> Connection:
    """Raises ValueError."""
    kind, _, name = device.partition(":")
    if kind == "adb":
        return Adb(name)
    if kind == "ssh" and name:
        return Ssh(name)
    raise ValueError(f'"{device}" is no device: give adb, adb:SERIAL or ssh:HOST')
