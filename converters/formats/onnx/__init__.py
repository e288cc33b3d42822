"""The ONNX file as protobuf: loading, checking, ordering and cutting it. `importers/onnx` gives it its meaning."""
