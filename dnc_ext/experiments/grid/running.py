"""A grid from its text to its tables."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from dnc_ext.errors import DncError, InputError
from dnc_ext.experiments.grid.cell import Cell
from dnc_ext.experiments.grid.job import GridJob
from dnc_ext.experiments.grid.queue import Planned, plan, run_cells
from dnc_ext.experiments.grid.reading import read_grid
from dnc_ext.experiments.grid.tables import write_tables
from dnc_ext.experiments.grid.workbench import Workbench
from dnc_ext.ops.conv import check_algorithm
from dnc_ext.pipelines.stages import choose_device, ready_backend

RESULT_FORMAT = 1


def run_grid(
    job: GridJob, say: Callable[[str], None], show: Callable[[dict[str, Any], str], None]
) -> None:
    """Checks all the cells, does the unfinished ones, writes the tables, and shows the result and
    the tables' text.

    Under torchrun each rank does whole cells, and there is no process group. Rank 0 waits for the
    others, and alone reports a failed cell: torchrun ends every rank as soon as one fails.
    """
    leads = os.environ.get("RANK", "0") == "0"
    cells = _chosen_cells(job)
    check_algorithm(job.algorithm)
    bench = Workbench(job.data, choose_device(job.device), job.algorithm, progress=leads)
    planned = plan(cells, bench, job.out)
    if leads:
        finished = sum(each.files.read()["status"] == "finished" for each in planned)
        say(f"The grid has {len(planned):,} cells, of which {finished:,} are finished")
    if job.check_only:
        if leads:
            show(_result(planned), "")
        return
    ready_backend(bench.device, job.algorithm)
    if not leads:
        run_cells(planned, bench, say, wait=False)
        return

    write = partial(write_tables, planned, job.out, job.name)
    run_cells(planned, bench, say, refresh=write)
    show(_result(planned), write())
    say(f"Wrote {job.out / job.name}.csv, .md and .tex")
    if failed := [each for each in planned if each.files.read()["status"] == "failed"]:
        raise DncError(
            f"{len(failed)} of {len(planned)} cells failed, and the same command tries them again; "
            f"the first is {failed[0].files.record}: {failed[0].files.read()['error']}"
        )


def _result(planned: list[Planned]) -> dict[str, Any]:
    cells = [
        {
            "settings": each.cell.settings,
            "record": each.files.record,
            "status": each.files.read()["status"],
        }
        for each in planned
    ]
    return {"format": RESULT_FORMAT, "cells": cells}


def _chosen_cells(job: GridJob) -> list[Cell]:
    try:
        cells = read_grid(job.text)
    except InputError as error:
        raise InputError(f"cannot use the grid {job.name}: {error}") from error
    known = dict.fromkeys(cell.settings.get("dataset", "none") for cell in cells)
    for name in job.datasets:
        if name not in known:
            raise InputError(f"the grid has no data set '{name}'; it has {', '.join(known)}")
    chosen = job.datasets or known
    return [cell for cell in cells if cell.settings.get("dataset", "none") in chosen]
