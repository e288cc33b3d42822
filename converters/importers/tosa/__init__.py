"""TOSA as a source."""
