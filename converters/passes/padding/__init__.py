"""Gives a graph whose sizes are known only at run time static shapes.

A tensor's *capacity* is the most that an open dimension can be, and its *extent* what that is in this run. The tensor
gets its capacity as its shape. What lies beyond the extent means nothing, so an op that would mix it in masks it first.
"""
