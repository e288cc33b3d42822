"""Runs in the user's Python, which has transformers and need not have this project. It imports nothing of ours."""
