"""Imports StableHLO modules."""
