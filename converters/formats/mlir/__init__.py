"""Reading and writing MLIR as text, with no LLVM."""
