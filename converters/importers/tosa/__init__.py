"""Imports TOSA modules."""
