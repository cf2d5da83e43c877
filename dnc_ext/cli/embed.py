"""`dnc embed`: features with their file names."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dnc_ext.cli import options
from dnc_ext.cli.options import job_from
from dnc_ext.cli.printing import print_written, say
from dnc_ext.pipelines.applying_job import ApplyingJob


@options.taking(options.OfModel)
def embed(
    images: options.Images,
    out: Annotated[Path, Option(metavar="FILE", help="The .npz file to write.")],
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Write each image's features and file name to a file for numpy.load.

    Example: dnc embed photos --adapter leaves.safetensors --out features.npz
    """
    job = job_from(ApplyingJob, locals())
    job.check(".npz")
    from dnc_ext.pipelines.applying import run_embedding

    print_written(out, run_embedding(job, say), as_json)
