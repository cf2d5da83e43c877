"""Putting a model to use: predictions and features for a folder of images."""

import csv
import io
import warnings
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import nn

from dnc_ext import models
from dnc_ext.data import ImageSet, load_images
from dnc_ext.data.cells import to_cell
from dnc_ext.data.folder import is_left_out
from dnc_ext.errors import DncWarning
from dnc_ext.files import write_atomically, writing_atomically
from dnc_ext.inference.embedding import embed
from dnc_ext.inference.prediction import predict, require_finite, support_classes
from dnc_ext.pipelines.applying_job import ApplyingJob
from dnc_ext.pipelines.models import load_model
from dnc_ext.pipelines.outputs import writing_new
from dnc_ext.pipelines.stages import Say, check_size, choose_device, timed

RESULT_FORMAT = 1
FEATURES_FORMAT = 1
DECIMALS = 4  # of a confidence


def run_predicting(job: ApplyingJob, say: Say) -> dict[str, Any]:
    """Writes the CSV file too, if the job names one."""
    assert job.images
    support, images = load_support(job), load_images(job.images)
    model = ready_model(job)
    classes, _ = support_classes(support)
    say(
        f"Classifying {_counted(images)} by {len(support):,} labeled ones of "
        f"{len(classes)} classes, at size {models.preprocessing_of(model).size}"
    )
    with timed({}, "predict"):
        found = predict(model, support, images)
    rows = zip(found.names, found.classes, found.confidences.tolist(), strict=True)
    predictions = [
        {"file": name, "class": label, "confidence": round(confidence, DECIMALS)}
        for name, label, confidence in rows
    ]
    result = described(job, model) | {"classes": classes, "predictions": predictions}
    if job.out:
        with writing_new(job.out):
            write_atomically(job.out, predictions_csv(result))
    return result


def predictions_csv(result: dict[str, Any]) -> bytes:
    text = io.StringIO()
    # Quotes keep a name in one cell also where a spreadsheet splits at semicolons or tabs.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    text.write("file,class,confidence\n")
    writer.writerows(
        (to_cell(row["file"]), to_cell(row["class"]), row["confidence"])
        for row in result["predictions"]
    )
    return text.getvalue().encode()


def run_embedding(job: ApplyingJob, say: Say) -> dict[str, Any]:
    """Writes the features file that docs/formats.md specifies."""
    assert job.images
    assert job.out
    images, model = load_images(job.images), ready_model(job)
    preprocessing = models.preprocessing_of(model)
    say(f"Embedding {_counted(images)}, at size {preprocessing.size}")
    with timed({}, "embed"):
        features = require_finite(embed(model, images)).cpu().numpy()
    with writing_new(job.out), writing_atomically(job.out) as file:
        np.savez(
            file,
            format=FEATURES_FORMAT,
            features=features,
            names=images.names,
            model=models.architecture_of(model) or "",
            **asdict(preprocessing),
        )
    return described(job, model) | {"images": len(features), "width": features.shape[1]}


def load_support(job: ApplyingJob) -> ImageSet:
    assert job.support
    support = load_images(job.support, labels=job.labels)
    classes, _ = support_classes(support)  # refuses it before a model is loaded
    if not job.labels:
        folders = {path.name for path in job.support.expanduser().iterdir() if path.is_dir()}
        for name in sorted(folders.difference(classes)):
            if not is_left_out(name):
                message = f"{job.support / name} has no images, so no image will get that class"
                warnings.warn(message, DncWarning, stacklevel=2)
    return support


def ready_model(job: ApplyingJob) -> nn.Module:
    """On the job's device, and with the job's size as its own."""
    device = choose_device(job.device)
    model = load_model(job.model, job.weights, job.adapter)
    preprocessing = models.preprocessing_of(model, job.size)
    check_size(model, preprocessing.size)
    models.record_preprocessing(model, preprocessing)
    return model.to(device)


def described(job: ApplyingJob, model: nn.Module) -> dict[str, Any]:
    """What the result of each of these commands starts with."""
    size = models.preprocessing_of(model).size
    resolved = {"model": models.architecture_of(model), "size": size}
    return {"format": RESULT_FORMAT, "settings": asdict(job) | resolved}


def _counted(images: ImageSet) -> str:
    return "1 image" if len(images) == 1 else f"{len(images):,} images"
