"""Qualcomm's chips that have an HTP."""

from typing import Literal, NamedTuple

Arch = Literal["v66", "v68", "v69", "v73", "v75", "v79", "v81"]
_DEFAULT_VTCM_MB = 4


class Chip(NamedTuple):
    name: str
    number: int  # QNN's `soc_model`.
    arch: Arch
    has_float16: bool
    vtcm_mb: int | None = None  # As Qualcomm's ExecuTorch back end states it. None leaves it to the compiler.

    @property
    def shares_weights(self) -> bool:
        """True if the graphs of one context binary can read one copy of their weights."""
        return self.arch not in ("v68", "v69")

    def loads_binaries_of(self, other: "Chip") -> bool:
        """True if it has the other chip's architecture, and is known to have the VTCM that such a binary asks for."""
        has_room = (self.vtcm_mb or 0) >= (other.vtcm_mb or _DEFAULT_VTCM_MB)
        return self.number == other.number or (self.arch == other.arch and has_room)


# The architecture is the one that QNN's compiler writes into a binary for that number.
# The first chip of each is its default.
CHIPS = [
    Chip("SM8350", 30, "v68", False, 4),
    Chip("SM7350", 32, "v68", False),
    Chip("SM7325", 35, "v68", False),
    Chip("SC8280X", 37, "v68", False),
    Chip("SA8295", 39, "v68", True, 8),
    Chip("SA8540", 62, "v68", True),
    Chip("SM8325", 34, "v68", False),
    Chip("SM7315", 38, "v68", False),
    Chip("SM8450", 36, "v69", True, 8),
    Chip("SM7450", 41, "v69", True),
    Chip("SM8475", 42, "v69", True, 8),
    Chip("SXR2230P", 53, "v69", True, 8),
    Chip("SM7475", 54, "v69", False),
    Chip("SM8550", 43, "v73", True, 8),
    Chip("SXR1230P", 45, "v73", False, 2),
    Chip("SSG2115P", 46, "v73", False, 2),
    Chip("SM6450", 50, "v73", False),
    Chip("SA8255", 52, "v73", True, 8),
    Chip("SSG2125P", 58, "v73", False, 2),
    Chip("SC8380XP", 60, "v73", True),
    Chip("SM7435", 61, "v73", False),
    Chip("SM7550", 64, "v73", False),
    Chip("QCS8550", 66, "v73", True),
    Chip("SM8635", 68, "v73", False),
    Chip("SM7675", 70, "v73", False),
    Chip("SM7635", 73, "v73", False),
    Chip("SM6650", 74, "v73", False),
    Chip("QCS9100", 77, "v73", True, 8),
    Chip("SM8735", 85, "v73", False),
    Chip("SM7750", 86, "v73", False),
    Chip("SM6475", 76, "v73", False),
    Chip("QCM6690", 78, "v73", False),
    Chip("SM8650", 57, "v75", True, 8),
    Chip("QCS8300", 82, "v75", True),
    Chip("SA7255", 67, "v75", True),
    Chip("QCS8625", 90, "v75", True),
    Chip("SM8750", 69, "v79", True, 8),
    Chip("SXR2330P", 75, "v79", True, 8),
    Chip("SM8850", 87, "v81", True, 8),
    Chip("SA8797", 72, "v81", True),
    Chip("SC8480XP", 88, "v81", True),
    Chip("SAR2230P", 95, "v81", False, 4),
    Chip("SW6100", 96, "v81", False, 4),
    Chip("SM8845", 97, "v81", True),
]
BY_NUMBER = {chip.number: chip for chip in CHIPS}
# These names share a number with a chip above, as in LiteRT's tables.
_OTHER_NAMES = {
    30: ["SM8350P"],
    35: ["QCS6490", "QCM6490"],
    46: ["SAR2130P"],
    52: ["SA8630", "SA8650", "SA8775"],
    58: ["SAR1130P"],
    66: ["QCM8550"],
    67: ["SA8610", "SA8620"],
    77: ["QCS9075"],
    78: ["QCS6690"],
    82: ["QCS8275"],
    97: ["SM8845P"],
}
CHIPS += [BY_NUMBER[number]._replace(name=name) for number, names in _OTHER_NAMES.items() for name in names]
BY_NAME = {chip.name: chip for chip in CHIPS}


def default_chip(arch: Arch) -> Chip:
    return next(chip for chip in CHIPS if chip.arch == arch)
