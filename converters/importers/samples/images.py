"""Reads photographs, and turns each into the bytes that a camera would give."""

import io
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from converters.formats.pixels import to_yuv
from converters.importers.preprocess.settings import may_be_image
from converters.importers.samples.given import Interface, UnreadableSample, invalid
from converters.ir import Array
from converters.ir.types import U8
from converters.preprocess import Preprocess, central_part

pi_heif.register_heif_opener()

# Pillow knows more, some of which it hands to other programs.
_FORMATS = ["JPEG", "PNG", "HEIF", "AVIF", "WEBP", "BMP", "GIF", "TIFF", "PPM"]
_THUMBNAIL_SIDE = 224
# By EXIF's orientation, from 2 on.
_TURN_NAMES = "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"
_TURNS = {number: Image.Transpose[name] for number, name in enumerate(_TURN_NAMES, 2)}


def is_image(path: Path) -> bool:
    with suppress(Exception), Image.open(path, formats=_FORMATS):
        return True
    return False


def _in_srgb(image: Image.Image) -> Image.Image:
    """Phones save wider colour spaces, in which the same colour has other numbers."""
    if image.mode in ("I", "F"):
        raise UnreadableSample("its values have 32 bits, and so no known range")
    if image.mode.startswith("I;16"):  # `convert` would clip it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(U8))
    if (profile := image.info.get("icc_profile")) and image.mode in ("RGB", "RGBA", "CMYK"):
        with suppress(ImageCms.PyCMSError):
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            return converted or image
    return image.convert("RGB")


def _upright(path: Path, least_side: int) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            image.draft(None, (least_side, least_side))  # A large JPEG is decoded at a fraction of its size.
            image.load()
            # `exif_transpose` writes the other tags again, and fails on one that a camera got wrong.
            turn, converted = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1)), _in_srgb(image)
            return converted if turn is None else converted.transpose(turn)
    except UnidentifiedImageError:
        raise UnreadableSample("it is no image") from None
    except Exception as failure:  # Each of Pillow's decoders has errors of its own.
        raise UnreadableSample(str(failure)) from None


def _planes(rgb: Array, settings: Preprocess) -> Array:
    (height, width, _), (matrix, offsets) = rgb.shape, to_yuv(settings.full_range)
    yuv = rgb @ matrix.T + offsets * 255
    chroma = yuv[..., 1:].reshape(height // 2, 2, width // 2, 2, 2).mean((1, 3))
    chroma = chroma[..., ::-1] if settings.pixels == "nv21" else chroma
    return np.asarray(np.rint(np.concatenate([yuv[..., :1], chroma.reshape(-1, width, 1)])).clip(0, 255), U8)


def frame_of(path: Path, settings: Preprocess, size: tuple[int, int]) -> Array:
    # An artifact that takes whole frames crops them itself, so the photograph only gets the frame's shape.
    crop = 1 if settings.crop and settings.frame else settings.crop
    image = _upright(path, int(2 * max(size) / (crop or 1)))
    height, width = central_part((image.height, image.width), size, crop)
    left, top = max(image.width - width, 0) / 2, max(image.height - height, 0) / 2
    image = image.resize(size[::-1], Image.Resampling.BICUBIC, (left, top, image.width - left, image.height - top))
    if settings.is_planar:
        return _planes(np.asarray(image), settings)
    mode = {"rgba": "RGBA", "gray": "L"}.get(settings.pixels or "", "RGB")
    pixels = np.asarray(image.convert(mode)).reshape(*size, -1)
    return pixels[..., ::-1] if settings.pixels == "bgr" else pixels


def image_reader(interface: Interface) -> Callable[[Path], dict[str, Array]]:
    """Returns a function that reads one photograph, as a batch of one. Raises ConversionError."""
    settings = {name: one for name, one in interface.preprocess.items() if one.pixels}
    if not settings:
        name = next((one.name for one in interface.inputs if may_be_image(one)), None)
        example = {name: {"pixels": "rgb", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}}
        hint = (
            f"Say how pixels become its input, with the numbers of its training: preprocess={json.dumps(example)}. "
            "If the model's metadata has them, preprocess=rgb is enough."
        )
        if name is None:
            raise invalid("The samples are images, and the model takes none.", f"It takes {interface.listing}.")
        raise invalid('The samples are images, which need the option "preprocess".', hint)
    declared = interface.only_input([one for one in interface.inputs if one.name in settings], "Images")
    own, dims = settings[declared.name], declared.dims or ()
    height, width = own.frame or own.resize or (interface.bounds.get(str(x), x) for x in dims[-3:-1])
    if not (isinstance(height, int) and isinstance(width, int)):
        raise invalid(f"Images need one size, and {declared} is open.", 'Bind it with "dims", or with "max_dims".')
    batch = (1,) * (len(dims) - 3)
    return lambda path: {declared.name: (frame := frame_of(path, own, (height, width))).reshape(*batch, *frame.shape)}


def save_thumbnail(path: Path, to: Path) -> None:
    """Writes a small JPEG, without the photograph's metadata."""
    image = _upright(path, _THUMBNAIL_SIDE)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    Image.fromarray(np.asarray(image)).save(to, "JPEG", quality=85)
