"""Rewrites for ops that TOSA lacks. For one primitive they are tried in the order of their definition."""

from converters.targets.tosa.rules import arithmetic, control, integers, movement, windows

__all__ = ["arithmetic", "control", "integers", "movement", "windows"]
