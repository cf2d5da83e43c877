"""`dnc adapt`: from unlabeled images to an adapter."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dnc_ext.cli import options
from dnc_ext.cli.options import job_from
from dnc_ext.cli.printing import print_written, say
from dnc_ext.pipelines.job import AdaptJob


@options.taking(options.OfAdaptation)
def adapt(
    data: Annotated[Path, Argument(metavar="IMAGES", help="Any tree of images.")],
    out: Annotated[Path, Option(metavar="FILE", help="The .safetensors file to write.")],
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Adapt a model to images without labels. The same command resumes after an interruption.

    Example: dnc adapt photos --out leaves.safetensors --size 128
    """
    job = job_from(AdaptJob, locals())
    job.check()
    from dnc_ext.pipelines.adapting import run_adapting

    if result := run_adapting(job, say):
        print_written(out, result, as_json)
