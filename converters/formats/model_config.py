"""Finds the files beside a model, and reads what those from the Hugging Face hub say of its inputs and classes."""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from converters.diagnostics import ConversionError
from converters.formats.tokenizer import reading, settings_in

PREPROCESSOR_CONFIG, CONFIG = "preprocessor_config.json", "config.json"
OPERATOR_FUNCTIONS = "operators.onnxtxt"  # The meaning of an ONNX model's custom operators.


def stays_in_folder(location: str) -> bool:
    """True if a model may name this file, as it does its external weights."""
    relative = PurePosixPath(location)
    return not (relative.is_absolute() or ".." in relative.parts or "\0" in location or len(location) > 250)


def config_file(folder: Path, name: str) -> Path:
    """Returns the path of a model's configuration. The hub keeps ONNX files one level below it."""
    return folder.parent / name if folder.name == "onnx" and not (folder / name).is_file() else folder / name


def _model_config(folder: Path) -> dict[str, Any]:
    """Returns what config.json says of the model. A file of that name may be some other program's."""
    with suppress(ConversionError):
        config = settings_in(config_file(folder, CONFIG))
        if {"architecture", "input_size", "mean", "std"} <= config.keys():  # Optimum exports timm's at the top level.
            config["pretrained_cfg"] = dict(config)
        return {key: config[key] for key in ("pretrained_cfg", "id2label", "label_names") if config.get(key)}
    return {}


def config_files(folder: Path) -> list[Path]:
    names = [PREPROCESSOR_CONFIG, *([CONFIG] if _model_config(folder) else [])]
    return [path for name in names if (path := config_file(folder, name)).is_file()]


def _sides(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        return (size["height"], size["width"]) if "height" in size else _sides(size.get("shortest_edge"))
    return None if size is None else (size, size)


def _numbers(given: Any) -> list[float]:
    return list(map(float, given if isinstance(given, list) else [given]))


def _of_image_processor(config: dict[str, Any]) -> dict[str, Any]:
    is_normalized = config.get("do_normalize", True) and "image_mean" in config
    mean, std = (config["image_mean"], config["image_std"]) if is_normalized else (0, 1)
    peak = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    offset = 1 if config.get("rescale_offset") else 0
    found: dict[str, Any] = {
        "mean": [(x + offset) / peak for x in _numbers(mean)],
        "std": [x ** (2 if config.get("include_top") else 1) / peak for x in _numbers(std)],
        "resize": (size := _sides(config.get("size"))),
        "order": "bgr" if config.get("do_flip_channel_order") else "rgb",
    }
    if config.get("do_center_crop") and (kept := _sides(config.get("crop_size"))):
        found |= {"resize": kept, "crop": min(1, min(kept) / min(size or kept))}
    elif size and config.get("crop_pct") and size[0] < 384:  # ConvNeXt's processor stretches larger images.
        found["crop"] = config["crop_pct"]
    return found


def stated_preprocessing(folder: Path, is_image: bool) -> dict[str, Any]:
    """Returns the fields of `Preprocess` that transformers' or timm's files state. Raises ConversionError."""
    config = settings_in(config_file(folder, PREPROCESSOR_CONFIG))
    with reading(PREPROCESSOR_CONFIG):
        if not is_image:
            return {"sample_rate": config.get("sampling_rate"), "standardize": config.get("do_normalize")}
        if config:
            return _of_image_processor(config)
    timm = _model_config(folder).get("pretrained_cfg")
    with reading(CONFIG):
        if not timm:
            return {}
        crop = None if timm.get("crop_mode") == "squash" else timm.get("crop_pct")
        return {"mean": timm["mean"], "std": timm["std"], "resize": timm["input_size"][1:], "crop": crop}


def start_token(folder: Path) -> int | None:
    """Returns the token with which an encoder-decoder's decoder starts. Raises ConversionError."""
    for name in ("generation_config.json", CONFIG):
        settings = settings_in(config_file(folder, name))
        with reading(name):
            if (token := settings.get("decoder_start_token_id")) is not None:
                return int(token)
    return None


def class_names(folder: Path) -> list[str]:
    """Returns the names of the model's classes, if its configuration has them. Raises ConversionError."""
    config = _model_config(folder)
    with reading(CONFIG):
        by_number = {int(number): str(name) for number, name in config.get("id2label", {}).items()}
        return [by_number.get(n, str(n)) for n in range(len(by_number))] or [*map(str, config.get("label_names", ()))]
