"""The files that Hexagon's and Adreno's bundles have in common."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from converters.formats.artifacts import BUILD_FILE, SAMPLE, WEIGHTS
from converters.formats.prefix import prefixed_code, prefixed_guide
from converters.formats.streaming import Sink, write_array
from converters.ir import DType
from converters.ir.types import F32
from converters.loops.printer import comment_text, print_program
from converters.loops.program import Program, Step
from converters.manifest import KernelInfo, Manifest
from converters.targets.compiler import Sample
from converters.targets.cost import credited_node
from converters.targets.recorder import Recorder

SHARED_CODE = Path(__file__).with_name("c")


def pasted(folder: Path, *names: str) -> str:
    """Concatenates fixed C files, with each fixed header inlined once. Includes of generated files are kept."""
    seen: set[str] = set()

    def text_of(name: str) -> str:
        path = folder / name if (folder / name).exists() else SHARED_CODE / name
        if not path.exists():
            return f'#include "{name}"\n'
        if name in seen:
            return ""
        seen.add(name)
        return re.sub(r'#include "(\w+\.h)"\n', lambda match: text_of(match[1]), path.read_text()) + "\n"

    return "".join(map(text_of, names))


def host_headers(manifest: Manifest) -> list[str]:
    """Returns the fixed C of the functions that host code has for run-time sizes and for a language model."""
    return [*["sized_on_host.h"] * bool(manifest.padding), *["language.h"] * bool(manifest.language)]


def _entry_constants(program: Program) -> list[str]:
    def rows(table: Iterable[Sequence[int]]) -> str:
        return " ".join("{" + "".join(f"{size}, " for size in row) + "0}," for row in table)

    in_order = sorted(program.entries.values(), key=lambda entry: entry.number)
    return [
        "",
        "/* The last input selects an entry point. Any input that it doesn't read, and any output that it doesn't",
        " * write, may be null. The tables have a row for each entry point, with the bytes that it uses of each. */",
        f"#define MODEL_ENTRIES {len(in_order)}",
        *(f"#define MODEL_ENTRY_{name.upper()} {entry.number}" for name, entry in program.entries.items()),
        f"#define MODEL_INPUT_BYTES_BY_ENTRY {rows(entry.bytes_read for entry in in_order)}",
        f"#define MODEL_OUTPUT_BYTES_BY_ENTRY {rows(entry.bytes_written for entry in in_order)}",
    ]


def header_constants(program: Program, sizes: Mapping[str, int | str], type_name: Callable[[DType], str]) -> str:
    lines = [f"#define MODEL_{name} {size}" for name, size in sizes.items()]
    lines += _entry_constants(program) if program.entries else []
    for side, buffers in (("INPUT", program.inputs), ("OUTPUT", program.outputs)):
        lines += ["", f"#define MODEL_{side}_COUNT {len(buffers)}"]
        for index, (name, x) in enumerate(buffers.items()):
            described = f"{comment_text(name)}: {type_name(x.type.dtype)} {list(x.type.shape)}"
            lines.append(f"#define MODEL_{side}_{index}_BYTES {x.type.nbytes} /* {described} */")
        listed = "".join(f" MODEL_{side}_{index}_BYTES," for index in range(len(buffers)))
        lines.append(f"#define MODEL_{side}_BYTES{listed} /* All of them, for an initializer. */")
    return "\n".join(lines)


@dataclass
class ChecksummedWeights:
    """The length and the checksum of weights.bin, by which the generated code tells it from another model's."""

    file: Sink
    nbytes: int = 0
    crc32: int = 0
    stamp: int | None = None  # The file's last word, if it ends in a checksum.

    def write(self, data: bytes | memoryview, /) -> None:
        self.nbytes, self.crc32 = self.nbytes + len(data), zlib.crc32(data, self.crc32)
        self.file.write(data)

    @property
    def constants(self) -> dict[str, int | str]:
        stamp = {} if self.stamp is None else {"WEIGHTS_STAMP": f"{self.stamp:#010x}u"}
        return {"WEIGHTS_BYTES": self.nbytes, "WEIGHTS_CRC32": f"{self.crc32:#010x}u", **stamp}


def write_weights(program: Program, recorder: Recorder, stamp_bytes: int = 0) -> ChecksummedWeights:
    """Writes weights.bin. With `stamp_bytes` it ends in its checksum, which code can test without reading the rest."""
    written: list[ChecksummedWeights] = []

    def write(file: Sink) -> None:
        written.append(weights := ChecksummedWeights(file))
        _write_buffers(program, weights)
        if stamp_bytes and weights.nbytes:
            weights.stamp = weights.crc32
            weights.write(weights.stamp.to_bytes(4, "little").rjust(stamp_bytes, b"\0"))

    recorder.write_files({WEIGHTS: write})
    return written[0]


def _write_buffers(program: Program, file: Sink) -> None:
    end = 0
    for buffer in program.buffers("weights"):
        if program.places[buffer] < end:  # It equals an earlier one.
            continue
        file.write(bytes(program.places[buffer] - end))
        assert buffer.data is not None
        write_array(file, buffer.packing.arranged(buffer.data) if buffer.packing else buffer.data, buffer.stored_dtype)
        end = program.places[buffer] + buffer.nbytes
    file.write(bytes(program.weight_bytes - end))


def describe_step(step: Step) -> KernelInfo:
    credited = credited_node(step.credited)
    return KernelInfo(
        name=step.name,
        kernel=step.kernel,
        nodes=list(dict.fromkeys(origin.node for origin in step.origins)),
        credited_to=credited.node if credited else None,
        entry=step.entry,
        multiply_adds=step.multiply_adds,
    )


def run_loop_passes(program: Program, passes: Sequence[partial[Program]], recorder: Recorder) -> Program:
    """Runs passes over a program within the current stage, and keeps the result as that stage's IR."""
    for one in passes:
        with recorder.timed_pass(one.func.__name__):
            program = one(program)
    recorder.keep_ir(print_program(program), Counter(step.kernel for step in program.steps))
    return program


def build_file(host_source: str) -> str:
    return (SHARED_CODE / BUILD_FILE).read_text().replace("@SOURCE@", host_source)


def write_prefixed(texts: Mapping[str, str], prefix: str, recorder: Recorder) -> None:
    recorder.write_texts(
        {
            name: (prefixed_guide if name.endswith(".md") else prefixed_code)(text, prefix)
            for name, text in texts.items()
        }
    )


def write_sample(sample: Sample | None, recorder: Recorder) -> None:
    """Writes sample.bin, in the format that benchmark.h describes."""
    if sample is None:
        return
    with (recorder.out / SAMPLE).open("wb") as file:
        file.writelines(array.tobytes() for array in sample.inputs)
        for expected, allowed in zip(sample.expected, sample.allowed, strict=True):
            file.write(expected.dtype.kind.encode() + bytes([expected.itemsize]))
            file.writelines([expected.tobytes(), allowed.astype(F32).tobytes()])
    recorder.keep_files(SAMPLE)
