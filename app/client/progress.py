from collections.abc import Callable

# The arguments are the step's name, the amount done and the total. Both numbers are 0 if they are unknown.
Progress = Callable[[str, int, int], None]
