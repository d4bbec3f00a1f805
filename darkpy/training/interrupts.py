"""Let a run finish its iteration and save before Ctrl-C ends it."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event; a second acts at once."""
    event = threading.Event()
    main = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if main
    }

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def defer(*_: object) -> None:
        event.set()
        restore()

    for number in before:
        signal.signal(number, defer)
    try:
        yield event
    finally:
        restore()
