"""Qualcomm's chips that have an HTP."""

from typing import Literal, NamedTuple

Arch = Literal["v66", "v68", "v69", "v73", "v75", "v79", "v81"]


class Chip(NamedTuple):
    name: str
    number: int  # QNN's `soc_model`.
    arch: Arch
    has_float16: bool


# The architecture is the one that QNN's compiler writes into a binary for that number.
# The first chip of each is its default.
CHIPS = [
    Chip("SM8350", 30, "v68", False),
    Chip("SM7350", 32, "v68", False),
    Chip("SM7325", 35, "v68", False),
    Chip("SC8280X", 37, "v68", False),
    Chip("SA8295", 39, "v68", True),
    Chip("SA8540", 62, "v68", True),
    Chip("SM8450", 36, "v69", True),
    Chip("SM7450", 41, "v69", True),
    Chip("SM8475", 42, "v69", True),
    Chip("SXR2230P", 53, "v69", True),
    Chip("SM7475", 54, "v69", False),
    Chip("SM8550", 43, "v73", True),
    Chip("SXR1230P", 45, "v73", False),
    Chip("SSG2115P", 46, "v73", False),
    Chip("SM6450", 50, "v73", False),
    Chip("SA8255", 52, "v73", True),
    Chip("SSG2125P", 58, "v73", False),
    Chip("SC8380XP", 60, "v73", True),
    Chip("SM7435", 61, "v73", False),
    Chip("SM7550", 64, "v73", False),
    Chip("QCS8550", 66, "v73", True),
    Chip("SM8635", 68, "v73", False),
    Chip("SM7675", 70, "v73", False),
    Chip("SM7635", 73, "v73", False),
    Chip("SM6650", 74, "v73", False),
    Chip("QCS9100", 77, "v73", True),
    Chip("SM8735", 85, "v73", False),
    Chip("SM7750", 86, "v73", False),
    Chip("SM8650", 57, "v75", True),
    Chip("QCS8300", 82, "v75", True),
    Chip("SM8750", 69, "v79", True),
    Chip("SXR2330P", 75, "v79", True),
    Chip("SM8850", 87, "v81", True),
    Chip("SA8797", 72, "v81", True),
    Chip("SC8480XP", 88, "v81", True),
]
BY_NAME = {chip.name: chip for chip in CHIPS}
BY_NUMBER = {chip.number: chip for chip in CHIPS}


def default_chip(arch: Arch) -> Chip:
    return next(chip for chip in CHIPS if chip.arch == arch)
