"""`dnc export`."""

import logging
from typing import Any

from dnc_ext.inference.export import converted
from dnc_ext.inference.prediction import support_classes
from dnc_ext.pipelines.applying import load_support
from dnc_ext.pipelines.outputs import Outputs
from dnc_ext.pipelines.stages import ready_model, result_of
from dnc_ext.settings import Bands, Labeled
from dnc_ext.settings.everyday import Export


def run_exporting(job: Export) -> dict[str, Any]:
    outputs = Outputs(job)
    support = load_support(job.support, **job.given(Labeled, Bands)) if job.support else None
    model, kind = ready_model(job), "onnx" if job.out.suffix.lower() == ".onnx" else "timm"
    fitted = f", with a classifier for {len(support):,} labeled images" if support else ""
    logging.getLogger(__name__).info(f"Converting the model for {kind}{fitted}")
    write = converted(model, job.out, support)
    with outputs.writing():
        write()
    return result_of(job, model) | {
        "kind": kind,
        "classes": support and support_classes(support)[0],
    }
