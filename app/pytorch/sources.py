"""Tells which arguments of the command line stand for a Hugging Face model."""

import re
from pathlib import Path

from converters.formats.recognition import MODEL_SUFFIXES, has_transformers_weights, is_gguf

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(/[^/]+\.gguf)?", re.ASCII)
_OTHER_SUFFIXES = ".pt2", ".pt", ".pth", ".safetensors", ".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".task"


def _is_name_on_the_hub(model: Path) -> bool:
    """A mistyped path is not looked up: it starts in a folder that exists, or ends as a model's file does."""
    is_file_name = model.suffix.lower() in (*MODEL_SUFFIXES, *_OTHER_SUFFIXES)
    is_file_name |= model.suffix == ".gguf" and len(model.parts) == 2
    return bool(_NAME.fullmatch(model.as_posix())) and not is_file_name and not Path(model.parts[0]).exists()


def is_hugging_face(model: Path) -> bool:
    """True for a GGUF file, a name on the hub, and a folder with the weights of transformers and no ONNX file."""
    if model.is_dir():
        return has_transformers_weights([path.name for path in model.iterdir()]) and not any(model.glob("*.onnx"))
    return is_gguf(model) if model.is_file() else _is_name_on_the_hub(model)
