"""Doing a grid's cells. Any number of processes may work on the same folder at once."""

import logging
import math
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from dnc_ext.errors import DncError, first_line, in_context
from dnc_ext.experiments.grid.cell import Cell
from dnc_ext.experiments.grid.store import CellFiles, cell_key
from dnc_ext.experiments.grid.workbench import Workbench

REFRESH_SECONDS = 60

log = logging.getLogger(__name__)


class Planned(NamedTuple):
    cell: Cell
    files: CellFiles
    identity: dict[str, Any]  # all that the result depends on
    published: dict[str, float]
    title: str


def plan(cells: Sequence[Cell], bench: Workbench) -> list[Planned]:
    """Checks every cell, and any record that it has. Writes nothing."""
    shown, planned = ["dataset", *distinguishing(cells)], {}
    for cell in sorted(cells, key=_locality):
        parts = (f"{name} {value}" for name, value in cell.given().items() if name in shown)
        title = ", ".join(parts)
        with in_context(after=f" (in the cell with {title})"):
            identity = {"kind": cell.kind, "settings": cell.keyed(), "inputs": cell.check(bench)}
        files = CellFiles(bench.out, cell_key(identity))
        files.read()
        planned[cell] = Planned(cell, files, identity, cell.published(bench), title)
    return [planned[cell] for cell in cells]


def distinguishing(cells: Sequence[Cell]) -> list[str]:
    """The settings that tell the cells apart, with the kind's headline."""
    last = cells[-1]  # never a baseline, which may lack some of the settings
    settings = [cell.flat() for cell in cells]

    def varies(name: str) -> bool:
        values = {each[name] for each in settings if name in each}
        return len(values - {None} if name in last.conditional else values) > 1

    return [name for name in settings[-1] if name in last.headline or varies(name)]


def run_cells(planned: Sequence[Planned], bench: Workbench, refresh: Callable[[], object]) -> None:
    """Does each unfinished cell that no other process holds. One that fails is recorded as such.

    Rank 0 calls `refresh` now and then, waits for the cells that were held, and takes over any
    whose process died.
    """
    started = refreshed = time.time()

    def is_due(each: Planned) -> bool:
        record = each.files.read()
        return record["status"] != "finished" and record.get("ended", -math.inf) < started

    queue = sorted(filter(is_due, planned), key=lambda each: _locality(each.cell))
    for timeout in (0, -1) if bench.leads else (0,):
        for number, each in enumerate(queue, 1):
            try:
                each.files.lock.parent.mkdir(parents=True, exist_ok=True)
                held = FileLock(each.files.lock).acquire(timeout)
            except Timeout:
                continue
            except OSError as error:
                raise DncError(f"cannot lock {each.files.lock}: {first_line(error)}") from error
            with held:
                if is_due(each):
                    log.info(f"Cell {number} of {len(queue)}: {each.title}")
                    _run(each, bench)
            if bench.leads and time.time() - refreshed > REFRESH_SECONDS:
                refresh()
                refreshed = time.time()


def _run(each: Planned, bench: Workbench) -> None:
    try:
        record = {"status": "finished", **asdict(each.cell.run(bench, each.files))}
    except Exception as error:  # whatever befalls one cell, the others still run
        cause = "" if isinstance(error, DncError) else f"{type(error).__name__}: "
        message = cause + first_line(error)
        log.info(f"Failed: {message}")
        record = {"status": "failed", "error": message, "traceback": traceback.format_exc()}
    each.files.write({**each.identity, "device": str(bench.device), "ended": time.time(), **record})
    if record["status"] == "finished":
        each.files.checkpoint.unlink(missing_ok=True)


def _locality(cell: Cell) -> list[str]:
    """Cells that decode the same images, and then load the same model, come together."""
    names = ("dataset", "unlabeled", "labeled_per_class", "episodes", "size", "model")
    return [str(cell.given().get(name)) for name in names]
