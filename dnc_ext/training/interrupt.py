"""Ctrl-C and SIGTERM, put off until a step is whole and saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

USUAL: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


@contextmanager
def deferring_signals(wanted: bool) -> Iterator[set[int]]:
    """Each signal is first only added to the set that this yields, and ends the program as the
    block does. A second one acts at once. A handler of the program's own is left alone."""
    caught: set[int] = set()
    wanted = wanted and threading.current_thread() is threading.main_thread()
    ours = [number for number in USUAL if wanted and signal.getsignal(number) is USUAL[number]]

    def note(number: int, _: object) -> None:
        caught.add(number)
        signal.signal(number, USUAL[number])

    for number in ours:
        signal.signal(number, note)
    try:
        yield caught
    finally:
        for number in ours:
            signal.signal(number, USUAL[number])
    if caught:
        raise KeyboardInterrupt if signal.SIGINT in caught else SystemExit(128 + signal.SIGTERM)
