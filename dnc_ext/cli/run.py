"""`dnc run`: the whole job in one command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from dnc_ext.cli import options
from dnc_ext.cli.options import job_from
from dnc_ext.cli.printing import print_accuracies, print_json, say
from dnc_ext.pipelines.job import Job


@options.taking(options.OfAdaptation)
def run(
    out: Annotated[
        Path, Option(metavar="DIR", help="Where to write the adapter, result.json and report.html.")
    ],
    data: Annotated[
        Path | None,
        Argument(help="A folder with one folder of images per class. Default: built-in digits."),
    ] = None,
    labels: options.Labels = None,
    layout: options.Layout = None,
    unlabeled: Annotated[
        str, Option(metavar="SHARE", help="The images to adapt on: a fraction, or a count.")
    ] = str(Job.unlabeled),
    classifier: Annotated[
        str,
        Option(help="Scores features: probe (the paper's), benchmark-probe, centroid, logistic."),
    ] = Job.classifier,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Adapt a model on some of the images, without their labels, and score it on the rest.

    Example: dnc run eurosat --out run --unlabeled 1350 --size 64 --steps 150
    """
    job = job_from(Job, locals(), unlabeled=_share(unlabeled))
    job.check()
    from dnc_ext.pipelines.running import run_job

    if (result := run_job(job, say)) is None:
        return
    say(f"Wrote {job.adapter_path}, {job.result_path} and {job.report_path}")
    if as_json:
        print_json(result)
        return
    rows = {"Source model": result["accuracy"]["source"], "Adapted": result["accuracy"]["adapted"]}
    print_accuracies(result["evaluation"], rows, result["gain"])


def _share(text: str) -> float:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise BadParameter(
            f"'{text}' is neither a fraction, such as 0.2, nor a count", param_hint="'--unlabeled'"
        ) from None
