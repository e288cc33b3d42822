"""Answers three questions about a conversion: why it failed, where the numbers went wrong, and what a node became."""
