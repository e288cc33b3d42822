"""Rewrites that know no target, and the legalization driver."""
