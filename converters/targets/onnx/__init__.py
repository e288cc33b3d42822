"""Writes a graph as an ONNX model that ONNX Runtime runs: `legality`, then `native`, then `writer`."""
