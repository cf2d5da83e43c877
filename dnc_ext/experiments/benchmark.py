"""A grid from its text to its tables."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from dnc_ext.commands.shared.stages import ready_backend
from dnc_ext.errors import DncError, InputError, in_context
from dnc_ext.experiments.grid.cell import Cell
from dnc_ext.experiments.grid.grid_file import read_grid
from dnc_ext.experiments.grid.queue import plan, run_cells
from dnc_ext.experiments.grid.tables import write_tables
from dnc_ext.experiments.grid.workbench import Workbench
from dnc_ext.ops.conv.table import check_algorithm
from dnc_ext.settings.research import Benchmark

log = logging.getLogger(__name__)


def execute(job: Benchmark, text: str, show: Callable[[dict[str, Any], str], None]) -> None:
    """Checks all the cells, does the unfinished ones, writes the tables, and shows them.

    Under torchrun each rank does whole cells, and there is no process group. Rank 0 waits for the
    others, and alone reports a failed cell: torchrun ends every rank as soon as one fails.
    """
    assert job.out
    check_algorithm(job.algorithm)
    name, bench = Path(job.grid).stem, Workbench(job, job.out)
    planned = plan(_chosen_cells(name, text, job.dataset), bench)
    write = partial(write_tables, planned, job.out, name)
    if bench.leads:
        finished = sum(each.files.read()["status"] == "finished" for each in planned)
        log.info(f"The grid has {len(planned):,} cells, of which {finished:,} are finished")
    if not job.check:
        ready_backend(bench.device, job.algorithm)
        run_cells(planned, bench, write)
    if bench.leads:
        cells = [
            {"settings": cell.given(), "record": files.record, "status": files.read()["status"]}
            for cell, files, *_ in planned
        ]
        show(job.result() | {"cells": cells}, "" if job.check else write())
    if bench.leads and not job.check:
        log.info(f"Wrote {job.out / name}.csv, .md and .tex")
        if failed := [each.files for each in planned if each.files.read()["status"] == "failed"]:
            raise DncError(
                f"{len(failed)} of {len(planned)} cells failed, and the same command tries them "
                f"again; the first is {failed[0].record}: {failed[0].read()['error']}"
            )


def _chosen_cells(name: str, text: str, chosen: tuple[str, ...]) -> list[Cell]:
    with in_context(f"cannot use the grid {name}: "):
        cells = read_grid(text)
    known = dict.fromkeys(cell.given().get("dataset", "none") for cell in cells)
    if unknown := set(chosen) - known.keys():
        raise InputError(f"the grid has no data set '{min(unknown)}'; it has {', '.join(known)}")
    return [cell for cell in cells if cell.given().get("dataset", "none") in (chosen or known)]
