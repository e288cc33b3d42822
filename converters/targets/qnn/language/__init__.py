"""Language models on the HTP, whose graphs are static and keep no state.

`caches` turns state into inputs and outputs, for each tier of the context. `parts` splits each such graph into what the
host computes before and after, and one part for each context binary.
"""
