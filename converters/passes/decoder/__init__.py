"""Turns a decoder whose KV cache is passed in and out into a module that keeps the cache as state.

The decoder is imported once, with the number of past tokens and of new ones open. `attention` finds what reads the
cache, and `entries` builds the graph at the sizes of prefill and of decode. An encoder-decoder is one graph too, until
`encoder` splits it.
"""
