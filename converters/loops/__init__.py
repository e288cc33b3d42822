"""The loop IR: explicit buffers, loop nests, loads and stores. Targets that emit code share it.

`lowering` makes a program from a graph, the passes in `passes/` turn one program into another, and `printer` writes it.
"""
