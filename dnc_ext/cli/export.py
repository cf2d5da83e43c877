"""`dnc export`: a model for plain timm, or for an ONNX runtime."""

from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from dnc_ext.cli import options
from dnc_ext.cli.options import job_from
from dnc_ext.cli.printing import print_written, say
from dnc_ext.pipelines.applying_job import ApplyingJob

OTHER_FORMATS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json", ".tflite")


@options.taking(options.OfModel)
def export(
    out: Annotated[
        Path, Option(metavar="PATH", help="A .onnx file, or else a new folder for timm.")
    ],
    support: Annotated[
        Path | None, Option(metavar="DIR", help="Labeled images, to include their classifier.")
    ] = None,
    labels: options.Labels = None,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Write the merged model with its preprocessing, for use without dnc_ext.

    Example: dnc export --adapter leaves.safetensors --support labeled --out leaves.onnx
    """
    job = job_from(ApplyingJob, locals())
    if out.suffix.lower() in OTHER_FORMATS:
        raise BadParameter("name a .onnx file, or a folder for timm", param_hint="'--out'")
    job.check()
    from dnc_ext.pipelines.exporting import run_exporting

    print_written(out, run_exporting(job, say), as_json)
