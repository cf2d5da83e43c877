"""A merged model, with its preprocessing and any classifier, for use without this library."""

import copy
from functools import partial
from typing import Any

from dnc_ext.adapt import merge
from dnc_ext.files import write_atomically, write_folder_atomically
from dnc_ext.inference.export.onnx_file import onnx_file
from dnc_ext.inference.export.timm_folder import timm_folder
from dnc_ext.inference.prediction import learn
from dnc_ext.pipelines.applying import described, load_support, ready_model
from dnc_ext.pipelines.applying_job import ApplyingJob
from dnc_ext.pipelines.outputs import writing_new
from dnc_ext.pipelines.stages import Say, timed


def run_exporting(job: ApplyingJob, say: Say) -> dict[str, Any]:
    """To ONNX if the job's `out` ends in .onnx, and otherwise to a folder for timm."""
    assert job.out
    as_onnx = job.out.suffix.lower() == ".onnx"
    support = load_support(job) if job.support else None
    model, classifier = ready_model(job), None
    if support:
        if not as_onnx:
            timm_folder(merge(copy.deepcopy(model).cpu()), None)  # refuses before the long work
        say(f"Fitting a classifier to {len(support):,} labeled images")
        with timed({}, "fit"):
            classifier = learn(model, support)
    merge(model.cpu())
    if as_onnx:
        say("Converting to ONNX")
        write = partial(write_atomically, job.out, onnx_file(model, classifier))
    else:
        write = partial(write_folder_atomically, job.out, timm_folder(model, classifier))
    with writing_new(job.out):
        write()
    classes = classifier.classes if classifier else None
    return described(job, model) | {"kind": "onnx" if as_onnx else "timm", "classes": classes}
