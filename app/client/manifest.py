"""Reads the manifest of `lowerdeck batch`. Paths in it are relative to its folder."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from app.batch_request import ONE_SET, OptionSet
from app.text import printable
from app.validation import describe_mistake
from converters.options import suggestion


class ManifestError(Exception):
    pass


class _JoiningSurrogates(SafeConstructor):
    """Joins surrogate pairs, which JSON uses to escape an emoji and which ruamel leaves as two characters."""

    def construct_scalar(self, node: Any) -> Any:
        text = super().construct_scalar(node)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _named(sets: Any) -> Any:
    pairs = enumerate(sets, 1) if isinstance(sets, list) else sets.items() if isinstance(sets, dict) else None
    return sets if pairs is None else {str(name): options or {} for name, options in pairs}


class _Models(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: str
    inputs: str | None = None
    options: OptionSet = {}


class BatchManifest(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    name: str = ""
    models: Annotated[
        list[Annotated[_Models, BeforeValidator(lambda x: {"path": x} if isinstance(x, str) else x)]],
        BeforeValidator(_as_list),
    ] = Field(min_length=1)
    targets: Annotated[list[str], BeforeValidator(_as_list)] = Field(min_length=1)
    options: OptionSet = {}
    option_sets: Annotated[dict[str, OptionSet], BeforeValidator(_named)] = Field(ONE_SET, min_length=1)


@dataclass(frozen=True)
class ListedModel:
    name: str
    path: Path
    inputs: Path | None
    options: dict[str, Any]


def read_manifest(path: Path) -> BatchManifest:
    try:
        reader = YAML(typ="safe", pure=True)  # It reads YAML 1.2, a superset of JSON.
        reader.Constructor = _JoiningSurrogates
        document = reader.load(path.read_bytes())
    except OSError as failure:
        raise ManifestError(f"can't read {path}: {failure.strerror}") from None
    except (YAMLError, ValueError, RecursionError) as failure:
        raise ManifestError(f"{path} is neither YAML nor JSON: {' '.join(str(failure).split())}") from None
    if not isinstance(document, dict):
        raise ManifestError(f"{path} must be a mapping with `models` and `targets`")
    try:
        return BatchManifest.model_validate({key: value for key, value in document.items() if value is not None})
    except ValidationError as invalid:
        causes = []
        for cause in invalid.errors():
            known = (BatchManifest if len(cause["loc"]) == 1 else _Models).model_fields
            causes.append(describe_mistake(cause["loc"], cause))
            if cause["type"] == "extra_forbidden":
                causes[-1] += f". {suggestion(str(cause['loc'][-1]), known)}"
        raise ManifestError(f"{path}: {'; '.join(causes)}") from None


def listed_models(manifest: BatchManifest, folder: Path, out: Path) -> list[ListedModel]:
    """Expands the manifest's globs. The last entry that matches a file wins, so exceptions can follow a glob."""
    found: dict[Path, ListedModel] = {}
    for entry in manifest.models:
        inputs = folder / _portable(entry.inputs) if entry.inputs else None
        if inputs and not (inputs.is_file() or inputs.is_dir()):
            raise ManifestError(f"the inputs {inputs} are not a file or a folder")
        for name in _matches(entry.path, folder, out):
            path = (folder / name).parent.resolve() / Path(name).name  # All spellings of a path give one key.
            first_name = found[path].name if path in found else printable(name)
            found[path] = ListedModel(first_name, path, inputs, entry.options)
    return list(found.values())


def _portable(path: str) -> Path:
    return Path(path.replace("\\", "/")).expanduser()


def _matches(pattern: str, folder: Path, out: Path) -> list[str]:
    """A pattern matches folders if it ends in a slash, and else files."""
    if (folder / (path := _portable(pattern))).exists():  # A name such as model[v2].onnx is not a glob.
        return [str(path)]
    names = sorted(glob.glob(str(path), root_dir=folder, recursive=True))  # noqa: PTH207  (it may be absolute)
    results = None if folder.resolve().is_relative_to(out.resolve()) else out.resolve()
    is_wanted = Path.is_dir if pattern.endswith(("/", "\\")) else Path.is_file
    names = [
        x for x in names if is_wanted(folder / x) and not (results and (folder / x).resolve().is_relative_to(results))
    ]
    if not names:
        raise ManifestError(f'"{pattern}" matches no file in {folder.absolute()}')
    return names
