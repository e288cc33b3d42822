"""The option `preprocess`, which says how raw data becomes an input of the model."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Pixels = Literal["rgb", "bgr", "rgba", "gray", "nv12", "nv21"]
ONLY_INPUT = "*"  # This name stands for the model's only input that can be an image, or a sound.

_Side = Annotated[int, Field(ge=1, le=2**15, strict=True)]
_ByChannel = Annotated[
    list[Annotated[float, Field(allow_inf_nan=False)]],
    Field(min_length=1, max_length=3),
    BeforeValidator(lambda given: [given] if isinstance(given, int | float) else given),
]
_FOR_SOUND = {"sample_rate", "standardize"}


class Preprocess(BaseModel):
    """How one input is made. What is left out comes from the model's metadata."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    pixels: Pixels | None = Field(None, description="The format of the bytes that the artifact takes.")
    mean: _ByChannel | None = Field(None, description="What is subtracted from values of 0 to 1, in the model's order.")
    std: _ByChannel | None = Field(None, description="What they are then divided by.")
    order: Literal["rgb", "bgr"] | None = Field(None, description="The order of the model's channels. By default rgb.")
    frame: tuple[_Side, _Side] | None = Field(None, description="The camera's height and width, if not the model's.")
    resize: tuple[_Side, _Side] | None = Field(None, description="The model's height and width, if they are open.")
    crop: float | None = Field(
        None, gt=0, le=1, description="The share of the largest central part of the model's shape that is kept."
    )
    full_range: bool | None = Field(None, description="For nv12 and nv21: luma runs from 0 to 255, not 16 to 235.")
    channels_last: bool | None = Field(None, description="The model's layout, where its shape doesn't tell.")
    sample_rate: int | None = Field(None, ge=1000, le=384_000, description="For WAV files: the model's rate in Hz.")
    standardize: bool | None = Field(None, description="For WAV files: give each a mean of 0 and a variance of 1.")

    @property
    def is_planar(self) -> bool:
        """True if a plane of luma is followed by one of chroma, at half the height and width."""
        return self.pixels in ("nv12", "nv21")

    @property
    def channels(self) -> int:
        return {"rgb": 3, "bgr": 3, "rgba": 4}.get(self.pixels or "", 1)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        given = {name for name, value in self if value is not None}
        if self.pixels is None and not (given and given <= _FOR_SOUND):
            raise ValueError('give "pixels" for an image, or "sample_rate" for a sound')
        if self.pixels and (misplaced := given & _FOR_SOUND):
            raise ValueError(f'"{min(misplaced)}" is for a sound, and "pixels" for an image')
        if self.full_range is not None and not self.is_planar:
            raise ValueError('"full_range" is only for nv12 and nv21')
        if self.std and min(self.std) <= 0:
            raise ValueError('"std" must be above 0')
        if self.mean and max(map(abs, self.mean)) > 2:
            raise ValueError('"mean" and "std" apply to values from 0 to 1, so divide both by 255')
        return self


def _by_input(given: Any) -> Any:
    """Expands the short forms, which name no input: a pixel format alone, or the settings of one input."""
    if isinstance(given, str):
        return {ONLY_INPUT: {"pixels": given}}
    is_bare = isinstance(given, dict) and any(not isinstance(x, dict | Preprocess) for x in given.values())
    return {ONLY_INPUT: given} if is_bare and not given.keys().isdisjoint(Preprocess.model_fields) else given


PreprocessByInput = Annotated[dict[str, Preprocess], BeforeValidator(_by_input)]


def central_part(whole: tuple[int, int], like: tuple[int, int], crop: float | None) -> tuple[float, float]:
    """Returns the height and width that `crop` keeps of an image that will be resized to `like`."""
    if crop is None:
        return whole
    scale = crop * min(whole[0] / like[0], whole[1] / like[1])
    return like[0] * scale, like[1] * scale
