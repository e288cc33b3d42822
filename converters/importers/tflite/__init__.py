"""Imports TFLite (LiteRT) models."""
