"""Completes the option `preprocess` from the model's inputs and its metadata."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from converters.diagnostics import Code, ConversionError, Diagnostic, error, warning
from converters.formats.model_config import stated_preprocessing
from converters.formats.pixels import ImageInput
from converters.importers.preprocess.steps import plain_grid
from converters.importers.signature import DeclaredInput, Dimension, with_bound_dimensions
from converters.importers.source import Source
from converters.ir.types import I8, U8, is_float
from converters.options import Options, suggestion
from converters.preprocess import ONLY_INPUT, Preprocess


@dataclass(frozen=True)
class ResolvedImage:
    image: ImageInput
    declared: DeclaredInput  # The bytes that the artifact takes.
    used_sizes: set[str]  # The names in `dims` and `input_shapes` that describe the model's own input.
    notes: list[Diagnostic]


def _invalid(problem: str, hint: str) -> ConversionError:
    return ConversionError(error(Code.INVALID_OPTION, f'Option "preprocess": {problem}.', hint))


def may_be_image(one: DeclaredInput) -> bool:
    sides = [dim for dim in one.dims or () if dim != 1]
    return len(one.dims or ()) in (3, 4) and len(sides) >= 2 and (is_float(one.dtype) or one.dtype in (U8, I8))


def may_be_sound(one: DeclaredInput) -> bool:
    dims = one.dims or ()
    return is_float(one.dtype) and 1 <= len(dims) <= 3 and dims[-1] != 1 and all(dim == 1 for dim in dims[1:-1])


def by_input(source: Source, options: Options) -> dict[str, Preprocess]:
    """Returns the option with the true name of each input."""
    inputs, found = [with_bound_dimensions(one, options) for one in source.inputs], {}
    for name, settings in options.preprocess.items():
        fitting = [one.name for one in inputs if (may_be_image if settings.pixels else may_be_sound)(one)]
        kind, listing = "an image" if settings.pixels else "a waveform", ", ".join(map(str, inputs))
        if name == ONLY_INPUT and len(fitting) != 1:
            problem = f"{'several inputs' if fitting else 'no input'} of the model can be {kind}"
            raise _invalid(problem, f'Name one, as in {{"NAME": {{"pixels": "rgb"}}}}. The model takes {listing}.')
        if name != ONLY_INPUT and name not in fitting:
            if name not in (names := [one.name for one in inputs]):
                raise _invalid(f'"{name}" is not an input', suggestion(name, names))
            raise _invalid(f'"{name}" can\'t be {kind}', f"The model takes {listing}.")
        found[fitting[0] if name == ONLY_INPUT else name] = settings
    return found


def _completed(settings: Preprocess, stated: dict[str, Any]) -> Preprocess:
    try:
        return Preprocess(**stated | settings.model_dump(exclude_none=True))
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        what = f"{'.'.join(map(str, problem['loc']))} {problem['msg']}".strip()
        raise _invalid(f"the model's metadata can't be used ({what})", "Give that setting yourself.") from None


def sound_settings(settings: Preprocess | None, folder: Path) -> Preprocess | None:
    """Returns how WAV files are read, or None if nothing gives their rate."""
    stated = stated_preprocessing(folder, is_image=False)
    if not (rate := (settings and settings.sample_rate) or stated["sample_rate"]):
        return None
    return _completed(settings or Preprocess.model_construct(), stated | {"sample_rate": rate})


def _is_channels_last(one: DeclaredInput, dims: Sequence[Dimension], settings: Preprocess) -> bool:
    first, last = (dim in (1, 3) or "channel" in str(dim).lower() for dim in (dims[-3], dims[-1]))
    if settings.channels_last is None and first == last:
        hint = 'It needs 1 or 3 channels. Bind them with "input_shapes", or give "channels_last".'
        raise _invalid(f"the channels of {one} can't be told from its sides", hint)
    return last if settings.channels_last is None else settings.channels_last


def _with_plain_integers(image: ImageInput, name: str) -> ImageInput:
    """Gives an integer input the pixels themselves, unless its normalization and its scale say otherwise."""
    settings, plain = image.settings, plain_grid(image.dtype == I8)
    if settings.mean is not None or settings.std is not None:
        if image.grid is None:
            raise _invalid(f'"{name}" takes integers that have no scale', 'Leave out "mean" and "std".')
        ends = (np.array([[0], [1]]) - (settings.mean or 0)) / (settings.std or 1) / image.grid[0] + image.grid[1]
        if np.abs(ends - (np.array([[0], [255]]) + plain[1])).max() > 1:
            return image
    return replace(image, settings=settings.model_copy(update={"mean": [0], "std": [1]}), grid=plain)


def resolved_image(
    source: Source, name: str, given: Preprocess, options: Options, folder: Path, stays_open: bool
) -> ResolvedImage:
    """`stays_open` says that the target keeps the dimensions that no option binds."""
    own = next(one for one in source.inputs if one.name == name)
    bound = with_bound_dimensions(own, options)
    dims, named = list(bound.dims or ()), list(bound.with_names().dims or ())
    is_last = _is_channels_last(own, dims, given)
    channels = dims[-1 if is_last else -3] if isinstance(dims[-1 if is_last else -3], int) else 3
    sides = named[-3:-1] if is_last else named[-2:]
    if channels not in (1, 3) or name in source.bfloat16_edges:
        raise _invalid(f"{own} is no image of 1 or 3 channels, in bytes or IEEE floats", "Leave it out.")

    stated = stated_preprocessing(folder, is_image=True) | source.stated_preprocessing(name)
    if not is_float(own.dtype) and source.input_grid(name) is None:  # Such a model normalizes by itself.
        stated |= {"mean": None, "std": None}
    if given.order not in (None, stated.get("order", "rgb")):
        stated |= {key: stated[key][::-1] for key in ("mean", "std") if isinstance(stated.get(key), list)}
    if stays_open or not options.max_dims.keys().isdisjoint(sides):
        stated["resize"] = None
    settings = _completed(given, stated)
    fixed = [side for side in sides if isinstance(side, int)]
    if given.resize and any(isinstance(a, int) and a != b for a, b in zip(sides, given.resize, strict=True)):
        raise _invalid(f'"resize" is not the size of {bound}', 'For the size of the camera\'s image, give "frame".')
    size = (fixed[0], fixed[1]) if len(fixed) == 2 else settings.resize
    if size is None and (settings.frame or settings.is_planar):
        raise _invalid(f"the height and the width of {own} are open", 'Give them as "resize": [HEIGHT, WIDTH].')
    if any(len(x) not in (1, channels) for x in (settings.mean, settings.std) if x):
        raise _invalid(f'"mean" and "std" need one value, or {channels}', f"{own} has that many channels.")
    frame = settings.frame or size
    if settings.is_planar and frame and (frame[0] % 2 or frame[1] % 2):
        raise _invalid(f"{settings.pixels} needs an even height and width", 'Give the camera\'s size as "frame".')

    settings = settings.model_copy(update={"resize": size, "channels_last": is_last})
    image, notes = ImageInput(settings, own.dtype, int(channels), len(dims) == 4, source.input_grid(name)), []
    if not is_float(own.dtype):
        image = _with_plain_integers(image, name)
    elif missing := [f"a {key} of {x}" for key, x in (("mean", 0), ("std", 1)) if getattr(settings, key) is None]:
        message = f'"{name}" gets {" and ".join(missing)}, since neither "preprocess" nor the model gives another.'
        notes.append(warning(Code.NOT_NORMALIZED, message, 'Give "mean" and "std" as in training, even if 0 and 1.'))
    normalization = {"mean": image.settings.mean or [0], "std": image.settings.std or [1]}
    image = replace(image, settings=image.settings.model_copy(update=normalization))

    height, width = frame or sides
    height = height // 2 * 3 if settings.is_planar and isinstance(height, int) else height
    declared = DeclaredInput(name, U8, (*dims[:-3], height, width, settings.channels))
    elsewhere = {dim for one in (declared, *source.inputs) if one is not own for dim in one.dims or ()}
    used = {dim for dim in own.with_names().dims or () if isinstance(dim, str) and dim not in elsewhere}
    return ResolvedImage(image, declared, (used & options.dims.keys()) | ({name} & options.input_shapes.keys()), notes)
