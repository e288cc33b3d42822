"""TFLite (LiteRT) models."""
