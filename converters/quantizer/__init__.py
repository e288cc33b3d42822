"""Quantizes a float model: chooses scales, and measures what they cost."""
