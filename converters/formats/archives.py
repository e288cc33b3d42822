"""Unpacks a zip or a tar. Only plain files are made, and only inside the given folder."""

import gzip
import lzma
import os
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from errno import EDQUOT, ENOSPC
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from converters.diagnostics import Code, ConversionError, error
from converters.formats.recognition import head_of, is_checkpoint, is_pytorch_export
from converters.limits import current_limits, over_limit

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0")
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
    OSError,
)
_CHUNK_BYTES = 1 << 20
_LONGEST_LINK = 4096


@dataclass(frozen=True)
class _Member:
    name: str
    size: int = 0
    open: Callable[[], IO[bytes] | None] | None = None  # It is None for a folder, a link or a device.
    link_to: str | None = None  # The link's target, relative to the archive's root.


def unpack_archive(path: Path, folder: Path) -> tuple[str, list[str]] | None:
    """Returns the kind of archive and the names of its files, or None if the file is no archive."""
    try:
        head = head_of(path)
    except OSError:
        return None  # Whatever opens it next reports the error.
    # MediaPipe's .task files are zips that may start with padding.
    if head.lstrip(b"\0").startswith(b"PK\x03\x04") and not (is_checkpoint(path) or is_pytorch_export(path)):
        kind, members = "zip", _zip_members(path)
    elif head.startswith(_COMPRESSED) or head[257:262] == b"ustar":
        kind, members = "tar", _tar_members(path, is_gzip=head.startswith(_COMPRESSED[0]))
    else:
        return None
    try:
        return kind, _unpack(members, folder)
    except _DAMAGE as failure:
        if getattr(failure, "errno", None) in (ENOSPC, EDQUOT):
            raise
        message = f"The {kind} archive can't be unpacked: {getattr(failure, 'strerror', None) or failure}."
        hint = "It may be truncated, damaged or encrypted. Pack it again."
        raise ConversionError(error(Code.INVALID_ARCHIVE, message, hint)) from None


def _zip_members(file: Path | IO[bytes], folder: str = "") -> Iterator[_Member]:
    """Yields a zip's members. A MediaPipe task may hold other tasks, which are unpacked as folders."""
    with zipfile.ZipFile(file) as archive:
        # A zip's directory states the sizes, so a zip bomb is refused before a byte is written.
        _check_totals(len(archive.infolist()), sum(info.file_size for info in archive.infolist()))
        for info in archive.infolist():
            name = folder + info.filename.replace("\\", "/")
            if stat.S_ISLNK(info.external_attr >> 16):
                target = os.fsdecode(archive.open(info).read(_LONGEST_LINK))
                yield _Member(name, link_to=posixpath.join(posixpath.dirname(name), target))
            elif (
                name.endswith(".task") and not folder and not _is_stray(name) and zipfile.is_zipfile(archive.open(info))
            ):
                yield from _zip_members(archive.open(info), f"{name}/")
            else:
                yield _Member(name, info.file_size, None if name.endswith("/") else partial(archive.open, info))


def _tar_members(path: Path, is_gzip: bool) -> Iterator[_Member]:
    if is_gzip and not tarfile.is_tarfile(path):
        yield _Member("model.onnx", open=lambda: gzip.open(path))  # type: ignore[arg-type, return-value]  # noqa: SIM115
        return
    with tarfile.open(path) as archive:
        for info in archive:
            if info.issym() or info.islnk():
                base = posixpath.dirname(info.name) if info.issym() else ""
                yield _Member(info.name, link_to=posixpath.join(base, info.linkname))
            else:
                yield _Member(info.name, info.size, partial(archive.extractfile, info) if info.isfile() else None)


def _check_totals(files: int, size: int) -> None:
    limits = current_limits()
    if files > limits.max_archive_files:
        raise over_limit(f"The archive holds more than {limits.max_archive_files:,} files.", "max_archive_files")
    if size > limits.max_unpacked_mb << 20:
        raise over_limit(f"Unpacked, the archive is over {limits.max_unpacked_mb:,} MB.", "max_unpacked_mb")


def _within_archive(name: str, what: str) -> str:
    normal = posixpath.normpath(name)
    if normal.startswith(("/", "../")) or normal == "..":
        hint = "Pack the files under relative names, and what links point to in their place (tar -h)."
        raise ConversionError(error(Code.UNSAFE_ARCHIVE, f"{what} leads outside the archive.", hint))
    return normal


def _is_stray(name: str) -> bool:
    """True for the files that macOS, git and editors leave in an archive."""
    parts = PurePosixPath(name).parts
    return name == "." or parts[-1].startswith("._") or any(part in ("__MACOSX", ".git") for part in parts)


def _unpack(members: Iterator[_Member], folder: Path) -> list[str]:
    files: dict[str, None] = {}
    links: dict[str, str] = {}
    written = 0
    for count, member in enumerate(members, 1):
        _check_totals(count, written + member.size)
        name = _within_archive(member.name, f'The path "{member.name}"')
        if _is_stray(name):
            continue
        if member.link_to is not None:
            links[name] = _within_archive(member.link_to, f'The link "{member.name}"')
        elif member.open and (source := member.open()):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with source, (folder / name).open("wb") as file:
                while chunk := source.read(_CHUNK_BYTES):
                    _check_totals(count, written := written + len(chunk))
                    file.write(chunk)
            files[name] = None
    for name, target in links.items():  # The Hugging Face cache, for one, holds links to its blobs.
        if target in files and name not in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _check_totals(0, written := written + (folder / target).stat().st_size)
            shutil.copyfile(folder / target, folder / name)  # onnx refuses weights that are links, hard ones too.
            files[name] = None
    return list(files)
