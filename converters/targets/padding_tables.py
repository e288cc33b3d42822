"""Generates the C for a padded model's call that takes sizes: its lines of model.h, and the tables of c/sized.h."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from converters.engines.bundle import artifact_type
from converters.ir.types import rounded_up
from converters.loops.printer import comment_text
from converters.manifest import Manifest, OpenDimension, Padding, TensorInfo

_ALIGNMENT = 128


def _open_rank(info: TensorInfo) -> int:
    return max((axis for axis, size in enumerate(info.padded_shape or (), 1) if isinstance(size, str)), default=0)


def _place_of(size: int | str, dimensions: Sequence[OpenDimension]) -> int:
    return [one.name for one in dimensions].index(size) if isinstance(size, str) else -1


def _row(info: TensorInfo, dimensions: Sequence[OpenDimension], staged_at: int = 0) -> str:
    sizes = (info.padded_shape or [])[: _open_rank(info)]
    axes = [f"{{{most}, {_place_of(size, dimensions)}}}" for most, size in zip(info.shape, sizes, strict=False)]
    return f"{{{artifact_type(info).nbytes}, {staged_at}, {len(axes)}, {{{', '.join(axes) or '{0, 0}'}}}}},"


def _size_lines(stem: str, dimensions: Sequence[OpenDimension]) -> Iterator[str]:
    yield f"#define MODEL_{stem}_COUNT {len(dimensions)}"
    for number, one in enumerate(dimensions):
        yield f"#define MODEL_{stem}_{number}_MOST {one.most} /* {comment_text(one.name)}, from {one.least} */"


def _shape_lines(side: str, infos: Sequence[TensorInfo], array: str, sizes: Sequence[OpenDimension]) -> Iterator[str]:
    yield f"#define MODEL_OWN_{side.upper()}_COUNT {len(infos)}"
    for number, info in enumerate(infos):
        if info.padded_shape:
            shape = (f"{array}[{_place_of(x, sizes)}]" if isinstance(x, str) else str(x) for x in info.padded_shape)
            yield f"/* The true shape of {side} {number} is [{', '.join(shape)}]. */"


@dataclass(frozen=True)
class PaddingTables:
    padding: Padding
    inputs: Sequence[TensorInfo]  # The model's own. Those that carry sizes and checks come after them.
    outputs: Sequence[TensorInfo]

    @classmethod
    def of(cls, manifest: Manifest) -> "PaddingTables | None":
        if (padding := manifest.padding) is None:
            return None
        inputs = [info for info in manifest.inputs if info.name != padding.sizes]
        outputs = [info for info in manifest.outputs if info.name not in (padding.output_sizes, padding.checks)]
        return cls(padding, inputs, outputs)

    @property
    def _staging_places(self) -> list[int]:
        sizes = (rounded_up(artifact_type(x).nbytes, _ALIGNMENT) if x.padded_shape else 0 for x in self.inputs)
        return list(accumulate(sizes, initial=0))

    @property
    def staging_bytes(self) -> int:
        """The total size of the inputs' padded copies."""
        return self._staging_places[-1]

    def header_lines(self) -> str:
        padding = self.padding
        checks = [f"the size from {comment_text(x.node or x.name)} is at most {x.most}" for x in padding.measured]
        checks += map(comment_text, padding.constraints)
        lines = [
            *_size_lines("SIZE", padding.input_dimensions),
            *_shape_lines("input", self.inputs, "sizes", padding.input_dimensions),
            *_size_lines("OUTPUT_SIZE", padding.output_dimensions),
            *_shape_lines("output", self.outputs, "output_sizes", padding.output_dimensions),
            *(f"/* Check {number}: {check}. */" for number, check in enumerate(checks)),
        ]
        return "\n\n" + "\n".join(lines)

    def macros(self) -> str:
        padding = self.padding
        limits = [*(x.most for x in padding.measured), *[0] * len(padding.constraints)]
        staged = zip(self.inputs, self._staging_places, strict=False)
        values = {
            "MOST_PADDED_RANK": max(1, *map(_open_rank, (*self.inputs, *self.outputs))),
            "STAGING_BYTES": self.staging_bytes,
            "MEASURED_COUNT": len(padding.measured),
            "SIZE_RANGE_ROWS": " ".join(f"{{{x.least}, {x.most}}}," for x in padding.input_dimensions),
            "CHECK_LIMIT_ROWS": ", ".join(map(str, limits)),
            "OWN_INPUT_ROWS": " ".join(_row(info, padding.input_dimensions, place) for info, place in staged),
            "OWN_OUTPUT_ROWS": " ".join(_row(info, padding.output_dimensions) for info in self.outputs),
        }
        return "".join(f"#define {name} {value}\n" for name, value in values.items())
