from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # What is being done, and how much of how much; 0 of 0 if that is unknown.
