"""The loop IR: explicit buffers, loop nests, loads and stores. Targets that emit code share it."""
