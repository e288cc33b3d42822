"""Turns a .pt2 file into ONNX, on the user's own machine and with their PyTorch. The service never loads one."""
