"""Prints, as JSON, all that a model's export depends on: locate MODEL. It is quick, since it doesn't import PyTorch.

MODEL is an absolute path, or a name on the hub, whose small files this downloads.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.spm", "vocab.txt", "merges.txt"]


def _stamps(paths: list[Path]) -> list[tuple[str, int, int]]:
    return [(x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in sorted(paths) if x.is_file()]


def _located(model: str) -> dict[str, object]:
    if (path := Path(model)).is_absolute():
        if path.is_file():
            return {
                "weights": str(path.parent),
                "folder": str(path.parent),
                "gguf": path.name,
                "files": _stamps([path]),
            }
        return {"weights": model, "folder": model, "gguf": None, "files": _stamps(list(path.iterdir()))}

    from huggingface_hub import snapshot_download

    owner, name, *gguf = model.split("/", 2)
    folder = snapshot_download(f"{owner}/{name}", allow_patterns=gguf or _SMALL_FILES, ignore_patterns=["*/*"])
    if gguf:
        return {"weights": folder, "folder": folder, "gguf": gguf[0]}
    return {"weights": model, "revision": Path(folder).name, "folder": folder, "gguf": None}


if __name__ == "__main__":
    print(json.dumps(_located(sys.argv[1]) | {"versions": [version("torch"), version("transformers")]}))
