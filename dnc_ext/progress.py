"""Progress on standard error: a bar on a terminal, one line that rewrites itself in a notebook,
and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

import rich.progress as bars
from rich.console import Console

LOG_INTERVAL_SECONDS, NOTEBOOK_INTERVAL_SECONDS = 10.0, 0.5

Report = Callable[[str, int, int], object]  # is called with (title, done, total)
Progress = bool | Report
Batch = TypeVar("Batch", bound=Sized)

_mirror: ContextVar[Report | None] = ContextVar("mirror", default=None)


@contextmanager
def mirrored(report: Report) -> Iterator[None]:
    """The progress that the block shows goes to `report` as well."""
    token = _mirror.set(report)
    try:
        yield
    finally:
        _mirror.reset(token)


@contextmanager
def progress_bar(title: str, total: int, show: Progress = True) -> Iterator[Callable[..., None]]:
    """Yields `advance(count=1, note="")`, to call as the work goes on."""
    if not show:
        yield lambda count=1, note="": None
        return
    console, done = Console(stderr=True), 0
    started = shown = time.monotonic()
    notebook = console.is_jupyter  # where rich's bar would need ipywidgets
    interval = NOTEBOOK_INTERVAL_SECONDS if notebook else LOG_INTERVAL_SECONDS
    text = bars.TextColumn("{task.description}", markup=False)
    columns = text, bars.BarColumn(), bars.TimeRemainingColumn()
    bar = bars.Progress(*columns, console=console, transient=True)
    task = bar.add_task(title, total=total)

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal done, shown
        done, now = done + count, time.monotonic()
        line = ", ".join(filter(None, (f"{title} {done}/{total}", note)))
        if report := _mirror.get():
            report(title, done, total)
        if callable(show):
            show(title, done, total)
        elif bar.live.is_started:
            bar.update(task, completed=done, description=line)
        elif done and (now - shown >= interval or (notebook and done == total)):
            shown, left = now, timedelta(seconds=round((now - started) * (total - done) / done))
            line = f"{line}, {left} left"
            sys.stderr.write(f"\r{line:<60}" if notebook else f"{line}\n")
            sys.stderr.flush()

    with ExitStack() as stack:
        if not callable(show) and console.is_terminal and not notebook:
            stack.enter_context(bar)
        if notebook:
            stack.callback(lambda: shown != started and sys.stderr.write("\n"))
        yield advance


def counting(title: str, batches: Iterable[Batch], total: int, show: Progress) -> Iterator[Batch]:
    """`batches`, with the progress through their `total` rows."""
    with progress_bar(title, total, show) as advance:
        for batch in batches:
            yield batch
            advance(len(batch))
