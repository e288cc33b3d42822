"""Rewrites quantized convolutions and matmuls into the forms that the kernels take."""
