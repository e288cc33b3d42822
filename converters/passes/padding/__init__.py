"""Gives static shapes to a graph whose sizes are known only at run time, by padding.

An open dimension's *capacity* is its upper bound, and its *extent* is its size in one run. Each tensor is allocated at
its capacity. The padding beyond the extent holds arbitrary values, so an op that would read it masks it first.
"""
