"""What the StableHLO and TOSA importers share."""
