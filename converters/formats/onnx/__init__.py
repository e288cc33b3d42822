"""Loads, checks, sorts and cuts ONNX files as protobuf. `importers/onnx` interprets their operators."""
