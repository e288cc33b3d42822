"""Turns what a user sends as samples into the inputs of a model."""
