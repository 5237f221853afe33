"""Removal of a temporary file when a signal terminates the process."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

# Their default action ends the process without running `finally` blocks.
_TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)
]


@contextmanager
def remove_on_termination(path: Path) -> Iterator[None]:
    """Remove `path` when the block ends, or when a termination signal arrives during it.

    A handler is installed only for the block, and only for a signal that has its default action,
    which the handler then takes. Python allows that in the main thread only.
    """

    def remove_file() -> None:
        with suppress(OSError):
            path.unlink()

    def handle_signal(number: int, _frame: FrameType | None) -> None:
        remove_file()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        raise SystemExit(128 + number)  # the default action does not apply to process 1

    try:
        with suppress(ValueError):  # not the main thread
            for number in _TERMINATION_SIGNALS:
                if signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, handle_signal)
        yield
    finally:
        remove_file()
        for number in _TERMINATION_SIGNALS:
            if signal.getsignal(number) is handle_signal:
                signal.signal(number, signal.SIG_DFL)
