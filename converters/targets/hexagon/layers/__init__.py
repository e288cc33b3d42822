"""Convolutions and matrix products of any source, in the one form that the kernels take."""
