"""Generates with a bundle that `llm` made, on its target's engine. The C in targets/c/ does the same for an app."""
