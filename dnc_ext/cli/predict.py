"""`dnc predict`: a class for each image, from a few labeled ones."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dnc_ext.cli import options
from dnc_ext.cli.options import job_from
from dnc_ext.cli.printing import print_bytes, print_json, say
from dnc_ext.pipelines.applying_job import ApplyingJob


@options.taking(options.OfModel)
def predict(
    images: options.Images,
    support: Annotated[
        Path, Option(metavar="DIR", help="The labeled images: class folders, or see --labels.")
    ],
    labels: options.Labels = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The .csv file. Default: standard output.")
    ] = None,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Classify images by a few labeled ones, and write a CSV of file, class and confidence.

    Example: dnc predict photos --support labeled --adapter leaves.safetensors --out classes.csv
    """
    job = job_from(ApplyingJob, locals())
    job.check(".csv")
    from dnc_ext.pipelines.applying import predictions_csv, run_predicting

    result = run_predicting(job, say)
    if out:
        say(f"Wrote {out}")
    if as_json:
        print_json(result)
    elif not out:
        print_bytes(predictions_csv(result))
