"""Everything that runs a model or calls an outside tool: the sources' runtimes and the targets' engines."""

import os

os.environ.setdefault(
    "ORT_DISABLE_TELEMETRY", "1"
)  # ONNX Runtime would report to its makers on the models that it loads.
