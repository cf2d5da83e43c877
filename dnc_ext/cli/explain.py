"""`dnc explain`: a picture of what TDM does in one episode."""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from dnc_ext.cli.options import (
    AllClasses,
    Data,
    Device,
    Json,
    Layout,
    Model,
    Seed,
    Size,
    Weights,
    job_from,
)
from dnc_ext.cli.printing import print_written, say
from dnc_ext.pipelines.outputs import check_out
from dnc_ext.pipelines.scoring_job import ScoringJob

FORMATS = (".png", ".svg", ".pdf")


def explain(
    data: Data,
    head: Annotated[str, Option(metavar="FILE", help="A head with TDM, from meta-train.")],
    out: Annotated[Path, Option(metavar="FILE", help="The picture: .png, .svg or .pdf.")],
    model: Model = None,
    weights: Weights = None,
    layout: Layout = None,
    all_classes: AllClasses = False,
    size: Size = None,
    ways: Annotated[int, Option(min=2, max=10, help="Classes in the episode.")] = ScoringJob.ways,
    shots: Annotated[int, Option(min=1, max=5, help="Support images a class.")] = 1,
    seed: Seed = ScoringJob.seed,
    device: Device = ScoringJob.device,
    as_json: Json = False,
) -> None:
    """Draw an episode's channel weights, and where in each image the weighted channels respond.

    Example: dnc explain leaves --head run/model.safetensors --out episode.png
    """
    if out.suffix.lower() not in FORMATS:
        raise BadParameter(f"it must end in one of {', '.join(FORMATS)}", param_hint="'--out'")
    arguments = dict(locals())
    del arguments["out"]
    job = job_from(ScoringJob, arguments, shots=(shots,))
    job.check()
    check_out(out)
    from dnc_ext.experiments.explaining import run_explaining

    print_written(out, run_explaining(job, out, say), as_json)
