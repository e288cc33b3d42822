"""A folder that Lowerdeck shares with its user.

A hidden ledger lists the SHA-256 of each file that we wrote, and only a file that still matches it is replaced or
deleted. New files are built in a hidden staging folder and then renamed into place under a lock. The renames follow a
journal, so the next command completes a swap that was killed halfway.
"""

import fcntl
import glob
import os
import shutil
import signal
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from converters.diagnostics import Code, ConversionError, error
from converters.manifest import Artifact
from converters.report import REPORT_NAME, inside

Digests = dict[str, str]  # The SHA-256 of each file, by its path within the folder.

_STAGING_PREFIX, _JOURNAL = ".lowerdeck-staging-", ".journal.json"
_DIGESTS = TypeAdapter(Digests)


class FileConflict(ConversionError):
    """Files that we may not replace are in the way."""


class _Journal(BaseModel):
    ledger_name: str
    ledger: Digests  # The ledger after the swap.
    displaced: Digests
    moves: dict[str, str]  # Each staged file's destination.


@contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked helper would keep the lock beyond the close.
        os.close(descriptor)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _is_report(name: str) -> bool:
    return Path(name).name == REPORT_NAME


def _conflict(path: Path, why: str) -> FileConflict:
    hint = "Move or delete it, or choose another path for the output. Nothing was changed."
    return FileConflict(error(Code.FILE_CONFLICT, f"{path} is in the way: {why}.", hint))


class OutputFolder:
    def __init__(self, path: Path, purpose: str, sources: Iterable[Path] = ()) -> None:
        """Opens the ledger for `purpose`. `sources` are the files that the command reads, and are never replaced."""
        self.path, self._ledger_name = path, f".lowerdeck-{purpose}.json"
        self._sources = [source.resolve() for source in sources]
        self._hashed: dict[tuple[int, ...], str] = {}

    def files_without_a_ledger(self) -> Digests:
        """Returns the files that are known to be ours although the folder has no ledger."""
        return {}

    def digest_of(self, name: str) -> str | None:
        if not (path := inside(self.path, name)).is_file():
            return None
        status = path.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if version not in self._hashed:
            self._hashed[version] = Artifact.of(self.path, name).sha256
        return self._hashed[version]

    def _is_unchanged(self, name: str, digest: str | None) -> bool:
        """True if the file has this digest and no symbolic link leads to it. Links are always the user's."""
        is_direct = (self.path / name).resolve() == self.path.resolve() / name
        return is_direct and digest is not None and self.digest_of(name) == digest

    @contextmanager
    def locked(self) -> Iterator[None]:
        with _locked(self.path, fcntl.LOCK_EX):
            self._recover()
            yield

    def require_free(self, patterns: Iterable[str], copies: Mapping[str, str] = {}) -> None:
        """Raises FileConflict unless all of our earlier files, and all that match these globs, may be replaced.

        `copies` has the digests of further files whose content is known in advance.
        """
        if not self.path.is_dir():
            if not (nearest := next(x for x in (self.path, *self.path.parents) if os.path.lexists(x))).is_dir():
                raise _conflict(nearest, "it is not a folder")
            return
        with self.locked():
            present = [name for pattern in patterns for name in glob.glob(pattern, root_dir=self.path)]  # noqa: PTH207
            self._displaced_by({**dict.fromkeys(present, ""), **copies}, self._ledger(), "")

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yields an empty folder on the same file system, to build the new files in."""
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as in_use:
            with self.locked():
                staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=self.path))
                in_use.enter_context(_locked(staging, fcntl.LOCK_EX))
            try:
                yield staging
            finally:
                if (staging / _JOURNAL).exists():  # The swap was interrupted, and taking the lock completes it.
                    in_use.enter_context(self.locked())
                shutil.rmtree(staging, ignore_errors=True)
                if is_new:
                    with suppress(OSError):
                        self.path.rmdir()

    def swap_in(self, staging: Path, staged: Mapping[str, str], subfolder: str = "") -> None:
        """Replaces our earlier files, or those in `subfolder`, with the staged ones. Call it within `locked`.

        Raises FileConflict before it changes anything.
        """
        prefix, ledger = f"{subfolder}/" if subfolder else "", self._ledger()
        displaced = self._displaced_by({prefix + name: digest for name, digest in staged.items()}, ledger, prefix)
        # What remains at a destination is an identical file of the user's. It stays theirs.
        moves = {
            x: prefix + x for x in staged if prefix + x in displaced or not os.path.lexists(self.path / prefix / x)
        }
        kept = {name: x for name, x in ledger.items() if name not in displaced and os.path.lexists(self.path / name)}
        ledger = kept | {destination: staged[name] for name, destination in moves.items()}
        journal = _Journal(ledger_name=self._ledger_name, ledger=ledger, displaced=displaced, moves=moves)
        with _uninterrupted():
            (partial := staging / f"{_JOURNAL}.partial").write_text(journal.model_dump_json(), encoding="utf-8")
            partial.replace(staging / _JOURNAL)
            self._follow_journal(staging)

    def write(self, contents: Mapping[str, bytes]) -> None:
        """Replaces our earlier files with these. Raises FileConflict."""
        with self.staging() as staging:
            for name, content in contents.items():
                (staging / name).write_bytes(content)
            with self.locked():
                self.swap_in(staging, {name: Artifact.of(staging, name).sha256 for name in contents})

    def _ledger(self) -> Digests:
        try:
            ledger = _DIGESTS.validate_json((self.path / self._ledger_name).read_bytes())
            return {name: digest for name, digest in ledger.items() if inside(self.path, name)}
        except FileNotFoundError:
            return self.files_without_a_ledger()
        except ValueError:
            raise _conflict(self.path / self._ledger_name, "it is damaged") from None

    def _is_source(self, name: str) -> bool:
        """True if the command reads this file, or if it has the name that exporters give a source's weights."""
        path = self.path.resolve() / name
        return any(str(path) == f"{source}{suffix}" for source in self._sources for suffix in ("", ".data", "_data"))

    def _displaced_by(self, new: Mapping[str, str], ledger: Digests, prefix: str) -> Digests:
        """Returns our files that the swap removes. Raises FileConflict, listing every file that is in the way."""
        displaced, reasons = {}, dict[Path, str]()
        for name in dict.fromkeys([*(name for name in ledger if name.startswith(prefix)), *new]):
            for parent in (self.path / parent for parent in Path(name).parents[:-1] if name in new):
                if parent.is_symlink() or (parent.exists() and not parent.is_dir()):
                    reasons[parent] = "it is a file or a symbolic link, and a folder is needed"
            if not os.path.lexists(path := self.path / name):
                continue
            is_source = self._is_source(name)
            if self._is_unchanged(name, ledger.get(name)) and not is_source:
                displaced[name] = ledger[name]
            elif (new.get(name) and self.digest_of(name) == new[name]) or (is_source and name not in new):
                continue
            elif is_source:
                reasons[path] = "this command reads it"
            else:
                reasons[path] = (
                    "it changed since Lowerdeck wrote it" if name in ledger else "Lowerdeck did not write it"
                )
        if reasons:
            raise FileConflict(*(found for pair in reasons.items() for found in _conflict(*pair).diagnostics))
        return displaced

    def _follow_journal(self, staging: Path) -> None:
        """Makes the journal's renames. It can be repeated after a kill at any point.

        The old report is removed first and the new one arrives last, so a report never describes half a bundle.
        """
        journal = _Journal.model_validate_json((staging / _JOURNAL).read_bytes())
        arrived = {to for name, to in journal.moves.items() if not inside(staging, name).exists()}
        for number, name in enumerate(sorted(journal.displaced.keys() - arrived, key=_is_report, reverse=True)):
            if self._is_unchanged(name, journal.displaced[name]):
                (self.path / name).replace(staging / f".displaced-{number}")  # Deleting a large file takes longer.
        for name in sorted((name for name, to in journal.moves.items() if to not in arrived), key=_is_report):
            if os.path.lexists(destination := inside(self.path, journal.moves[name])):
                raise _conflict(destination, "it appeared while an interrupted run was being completed")
            destination.parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(destination)
        for parent in _parents_of(journal.displaced):
            with suppress(OSError):  # It is not empty.
                inside(self.path, parent).rmdir()
        (ledger := staging / ".ledger").write_bytes(_DIGESTS.dump_json(journal.ledger, indent=1))
        ledger.replace(inside(self.path, journal.ledger_name))
        (staging / _JOURNAL).unlink()

    def _recover(self) -> None:
        """Completes or removes what killed runs left. A live run holds the lock of its staging folder."""
        for staging in self.path.glob(f"{_STAGING_PREFIX}*"):
            with suppress(BlockingIOError, FileNotFoundError, PermissionError), ExitStack() as stack:
                if (staging / _JOURNAL).exists():  # Its writer held the lock that we hold now, so it has ended.
                    self._follow_journal(staging)
                else:
                    stack.enter_context(_locked(staging, fcntl.LOCK_EX | fcntl.LOCK_NB))
                shutil.rmtree(staging, ignore_errors=True)


def _parents_of(names: Collection[str]) -> list[str]:
    """Returns the parent folders of these paths, each before its own parent."""
    return sorted({str(parent) for name in names for parent in Path(name).parents[:-1]}, reverse=True)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Keeps the bundle in a folder whole and unchanged while the block runs."""
    with ExitStack() as stack:
        if folder.is_dir():
            if any(folder.glob(f"{_STAGING_PREFIX}*/{_JOURNAL}")):
                with OutputFolder(folder, "bundle").locked():
                    pass
            stack.enter_context(_locked(folder, fcntl.LOCK_SH))
        yield
