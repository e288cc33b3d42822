"""Reads and writes bytes: ONNX files, MLIR text, flatbuffers, archives, `.npz` and streamed weights."""
