"""Puts results into users' folders without losing anything that is there. Every command writes through this."""
