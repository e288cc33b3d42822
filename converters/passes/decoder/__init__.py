"""Turns a decoder that takes and gives its key-value cache into a module that keeps it.

The decoder is imported once, with the number of past tokens and of new ones open. `attention` finds what reads the
cache, and `entries` builds the graph at the sizes of prefill and of decode.
"""
