"""Reads and edits TFLite files as the objects of LiteRT's own schema module."""
