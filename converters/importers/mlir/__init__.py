"""Holds what the StableHLO and TOSA importers share."""
