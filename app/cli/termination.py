"""Makes SIGTERM and SIGHUP unwind the stack as Ctrl-C does. By default they would leave temporary folders behind."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = signal.SIGTERM, signal.SIGHUP


class Terminated(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    has_begun = False

    def unwind(number: int, _: FrameType | None) -> None:
        nonlocal has_begun
        if not has_begun:  # `timeout` sends its signal twice, and the second must not interrupt the cleaning.
            has_begun = True
            raise Terminated(number)

    fatal = [x for x in _SIGNALS if signal.getsignal(x) is signal.SIG_DFL]  # `nohup` has SIGHUP ignored.
    for number in fatal:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in fatal:
            if signal.getsignal(number) is unwind and not has_begun:
                signal.signal(number, signal.SIG_DFL)
