"""ONNX as a source."""
