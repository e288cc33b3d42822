"""Puts the option `preprocess` in front of a source."""
