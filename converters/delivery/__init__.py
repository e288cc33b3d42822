"""Puts results into users' folders without losing any of their files. Every command writes through this package."""
