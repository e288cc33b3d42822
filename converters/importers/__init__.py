"""Imports the source formats. Each reads a model into the core IR, and knows the model's own runtime."""
