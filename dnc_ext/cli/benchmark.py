"""`dnc benchmark`: a grid of experiments, and its tables."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from dnc_ext.cli.options import Algorithm, Device, Json
from dnc_ext.cli.printing import print_json, print_text, say
from dnc_ext.experiments.grid.job import SHIPPED, GridJob, grid_text
from dnc_ext.pipelines.job import Job
from dnc_ext.pipelines.outputs import check_writable


def benchmark(
    grid: Annotated[str, Argument(help=f"A TOML file, or one of: {', '.join(SHIPPED)}.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where to keep the cells and write the tables.")
    ] = None,
    data: Annotated[
        Path, Option(metavar="DIR", help="The folder that has a folder for each data set.")
    ] = Path(),
    dataset: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this data set. May be repeated.")
    ] = None,
    device: Device = Job.device,
    algorithm: Algorithm = Job.algorithm,
    check: Annotated[
        bool, Option("--check", help="Check the grid and count its cells, but run none.")
    ] = False,
    show: Annotated[bool, Option("--show", help="Print the grid, to copy and edit.")] = False,
    as_json: Json = False,
) -> None:
    """Run a grid of experiments, and write its tables. The same command again goes on with it.

    Example: dnc benchmark quick --data data --out runs/quick
    """
    text = grid_text(grid)
    if show:
        _show({"grid": text}, text, as_json)
        return
    if out is None:
        raise BadParameter("a folder for the results is needed", param_hint="'--out'")
    job = GridJob(Path(grid).stem, text, data, out, tuple(dataset or ()), device, algorithm, check)
    check_writable(out)
    from dnc_ext.experiments.grid.running import run_grid

    run_grid(job, say, partial(_show, as_json=as_json))


def _show(result: dict[str, Any], text: str, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        print_text(text, end="")
