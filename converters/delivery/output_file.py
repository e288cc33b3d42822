"""A single file that a command writes."""

import glob
from collections.abc import Callable, Iterable
from pathlib import Path

from converters.delivery.output_folder import Digests, OutputFolder
from converters.manifest import Artifact


class OutputFile(OutputFolder):
    def __init__(self, path: Path, sources: Iterable[Path]) -> None:
        """Claims the path. Raises FileConflict if a file that we may not replace is there."""
        super().__init__(path.parent, path.name, sources)
        self._name = path.name
        self.require_free([glob.escape(path.name)])

    def files_without_a_ledger(self) -> Digests:
        """Treats an empty file, such as mktemp creates, as replaceable."""
        digest = self.digest_of(self._name)
        return {self._name: digest} if digest and not (self.path / self._name).stat().st_size else {}

    def save(self, write: Callable[[Path], None]) -> None:
        with self.staging() as staging:
            write(staging / self._name)
            with self.locked():
                self.swap_in(staging, {self._name: Artifact.of(staging, self._name).sha256})
