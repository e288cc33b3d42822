import hashlib
from functools import cache
from pathlib import Path

__version__ = "0.1.0"


@cache
def build_digest() -> str:
    """Returns a digest of the converter's source files, which identifies the code of an installation."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".c", ".h", ".cl"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
