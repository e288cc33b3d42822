"""Stores a result from a device beside the job that made the bundle."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from app.client.connection import FAILURES, Connection, explain
from converters.diagnostics import Code, ConversionError, error, first_few
from converters.formats.artifacts import RUN_ON_A_DEVICE
from converters.manifest import Artifact
from converters.report import Verification


@dataclass(frozen=True)
class StoredJob:
    """A job on a server, and the user's copy of its bundle. The methods raise ConversionError."""

    server: str
    id: str
    folder: Path

    def require_same_bundle(self) -> None:
        """Checks that the folder holds the job's bundle. Call it before the run, which may take minutes."""
        with self._connected() as connection:
            listed = connection.call("GET", f"{self._path}/artifacts")["artifacts"]
            theirs = {x["name"]: x["sha256"] for x in listed if RUN_ON_A_DEVICE.fullmatch(x["name"])}
        ours = self._files()
        if differing := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
            message = f"{self.folder} is not the bundle of that job: it differs in {first_few(differing)}."
            raise ConversionError(error(Code.WRONG_MODEL, message, "Download that job's files, or correct --job."))

    def store(self, verification: Verification) -> None:
        body = {"verification": verification.model_dump(mode="json"), "files": self._files()}
        with self._connected() as connection:
            connection.call("POST", f"{self._path}/device-checks", json=body)

    @property
    def _path(self) -> str:
        return f"v1/jobs/{quote(self.id, safe='')}"

    def _files(self) -> dict[str, str]:
        names = (path.name for path in self.folder.iterdir() if RUN_ON_A_DEVICE.fullmatch(path.name))
        return {name: Artifact.of(self.folder, name).sha256 for name in names}

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        try:
            with closing(Connection(self.server)) as connection:
                yield connection
        except FAILURES as failure:
            message, hint = explain(failure)
            if getattr(failure, "status", 0) in (404, 409):
                message, hint = f"The server answered {failure}", "Check the id given to --job."
            raise ConversionError(error(Code.SERVER_ERROR, message, hint)) from None
