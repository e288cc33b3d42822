"""Builds the benchmark that runs a context binary on a user's device, with their ONNX Runtime and QNN libraries."""

from collections.abc import Sequence
from pathlib import Path

from onnx import helper

from converters.engines.bundle import artifact_type
from converters.engines.devices.benchmark import Benchmark
from converters.engines.hexagon.qnn_tiers import shaped_for
from converters.manifest import Manifest, QnnBinary, QnnGraph, TensorInfo
from converters.targets.c_bundle import pasted

_PRELUDE = """#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>
typedef struct { const char *name; int type; size_t bytes, rank; int64_t shape[8]; } tensor;
"""


def _literal(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode()) + '"'


def _table(side: str, infos: Sequence[TensorInfo]) -> str:
    types = list(map(artifact_type, infos))
    rows = (
        f"{{{_literal(info.name)}, {helper.np_dtype_to_tensor_dtype(type.dtype)}, {type.nbytes}, {len(type.shape)}, "
        f"{{{', '.join(map(str, type.shape or [0]))}}}}}, "
        for info, type in zip(infos, types, strict=True)
    )
    return (
        f"#define MODEL_{side}_COUNT {len(infos)}\n"
        f"#define MODEL_{side}_BYTES {''.join(f'{type.nbytes}, ' for type in types)}\n"
        f"static const tensor {side}S[] = {{{''.join(rows)}{{0}}}};\n"
    )


def benchmark_of(folder: Path, manifest: Manifest, binary: QnnBinary, graph: QnnGraph) -> Benchmark:
    texts = {"WRAPPER": graph.wrapper, "HTP_ARCH": binary.arch.removeprefix("v"), "SOC_MODEL": str(binary.soc_model)}
    parts = [_PRELUDE, *(f"#define {name} {_literal(text)}\n" for name, text in texts.items())]
    parts += [
        _table("INPUT", shaped_for(graph, manifest.inputs)),
        _table("OUTPUT", shaped_for(graph, manifest.outputs)),
    ]
    text = "".join(parts) + pasted(Path(__file__).with_name("c"), "session.h")
    return Benchmark(text, None, [], [folder / graph.wrapper, folder / binary.context], library="libonnxruntime.so")
