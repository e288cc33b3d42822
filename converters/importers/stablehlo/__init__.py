"""StableHLO as a source."""
