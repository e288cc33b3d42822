"""Runs a bundle on a user's own phone or board."""
