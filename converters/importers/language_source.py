"""Opens a language model, which may be an export of several files."""

from pathlib import Path

from converters.importers.source import FileSource


def as_language_model(source: FileSource, path: Path) -> FileSource:
    """Returns the whole language model that the file at `path` belongs to. `source` is that file, opened."""
    return source.with_whole_caches()
