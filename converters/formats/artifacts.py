"""The names of the files in a bundle. Targets write them, engines run them, and users rely on them."""

TOSA_FLATBUFFER = "model.tosa"
TOSA_TEXT = "model.tosa.mlir"

STABLEHLO_PORTABLE = "model.stablehlo.mlirbc"
STABLEHLO_TEXT = "model.stablehlo.mlir"

# Hexagon and Adreno.
C_SOURCE = "model.c"
C_HEADER = "model.h"
WEIGHTS = "weights.bin"

HEXAGON_LIBRARY = "libmodel.a"
HEXAGON_RUNNER = "runner"
HEXAGON_GUIDE = "HEXAGON.md"
QNN_MODEL = "model.qnn.onnx"
QNN_CONTEXT_MODEL = "model_ctx.onnx"
QNN_GUIDE = "QNN.md"

OPENCL_KERNELS = "kernels.cl"
ADRENO_BUILD_FILE = "CMakeLists.txt"
ADRENO_BENCHMARK = "benchmark.c"
ADRENO_SAMPLE = "sample.bin"
ADRENO_GUIDE = "ADRENO.md"

QUANTIZED_MODEL = "model.quantized.onnx"
