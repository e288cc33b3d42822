"""Reads and writes MLIR as text, without LLVM."""
