"""Reading and writing bytes: ONNX files, MLIR text, flatbuffers, archives, `.npz` and streamed weights."""
