"""Exports .pt2 files and Hugging Face models to ONNX, with the user's own PyTorch. The service never loads one."""
