"""ONNX Runtime and the onnx package's own tools."""
