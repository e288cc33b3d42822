"""The names of the files in a bundle. Targets write them, engines run them, and users rely on them."""

import re

from converters import manifest

NODES = "nodes.json"
PICTURES = "pictures/"  # A server keeps thumbnails of the user's samples for the job's page, outside the bundle.
IR_LISTINGS = "ir/[0-9][0-9]-*.txt"

TOSA_FLATBUFFER = "model.tosa"
TOSA_TEXT = "model.tosa.mlir"
VELA_MODEL = "model_vela.tflite"

STABLEHLO_PORTABLE = "model.stablehlo.mlirbc"
STABLEHLO_TEXT = "model.stablehlo.mlir"
WEIGHTS_INDEX = "weights.json"  # With `llm`, where in weights.bin each argument lies.

# Hexagon and Adreno.
C_SOURCE = "model.c"
C_HEADER = "model.h"
WEIGHTS = "weights.bin"
BUILD_FILE = "CMakeLists.txt"
BENCHMARK = "benchmark.c"
SAMPLE = "sample.bin"
GENERATION_SOURCE, GENERATION_HEADER, VOCABULARY_TABLE = "generation.c", "generation.h", "vocabulary.h"
GENERATE_EXAMPLE, TRANSCRIBE_EXAMPLE = "generate.c", "transcribe.c"
FOR_GENERATING = GENERATION_SOURCE, GENERATION_HEADER, VOCABULARY_TABLE, GENERATE_EXAMPLE, TRANSCRIBE_EXAMPLE

HEXAGON_LIBRARY = "libmodel.a"
HEXAGON_RUNNER = "runner"
HEXAGON_HOST_SOURCE = "host.c"
HEXAGON_HOST_HEADER = "host.h"
HEXAGON_SKELETON_SOURCE = "skeleton.c"
HEXAGON_SKELETON = "libmodel_skel.so"  # With the default prefix.
HEXAGON_GUIDE = "HEXAGON.md"
QNN_MODEL, QNN_CONTEXT_MODEL, QNN_CONTEXT = manifest.QNN_MODEL, manifest.QNN_CONTEXT_MODEL, manifest.QNN_CONTEXT
QNN_GUIDE = "QNN.md"
QNN_WEIGHTS = "model.qnn.data"  # If there are several graphs, they share this file.
QNN_DLC = "model.dlc"

OPENCL_KERNELS = "kernels.cl"
ADRENO_GUIDE = "ADRENO.md"

QUANTIZED_MODEL = "model.quantized.onnx"
# A language model for QNN has these too.
QNN_HOST_WEIGHTS, QNN_GENERATE_EXAMPLE, GENAI_CONFIG = "host.data", "generate.py", "genai_config.json"
EXPORTED_MODEL = "exported.onnx"  # From a .pt2 file.

# The files of a bundle that decide what a device computes.
RUN_ON_A_DEVICE = re.compile(
    r"(model|host)\.[ch]|kernels\.cl|weights\.bin|lib\w+_skel\.so|model\w*_ctx(\.onnx|_qnn\.bin)"
)


def qnn_names(*parts: str) -> tuple[str, str]:
    """Names the ONNX file and the wrapper of one graph for QNN. The parts say which further chip or tier it is for."""
    stem = "_".join(["model", *filter(None, parts)])
    return f"{stem}.qnn.onnx", f"{stem}_ctx.onnx"
