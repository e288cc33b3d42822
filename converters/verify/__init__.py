"""Runs the delivered artifact and the uploaded model on the same inputs, and compares them."""
