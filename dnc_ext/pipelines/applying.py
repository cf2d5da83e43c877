"""Putting a model to use: predictions and features for a folder of images."""

import csv
import io
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from dnc_ext import models
from dnc_ext.data import ImageSet, load_images
from dnc_ext.data.cells import to_cell
from dnc_ext.data.folder import is_left_out
from dnc_ext.errors import DncWarning
from dnc_ext.files import write_atomically, writing_atomically
from dnc_ext.inference.embedding import embed
from dnc_ext.inference.prediction import predict, require_finite, support_classes
from dnc_ext.pipelines.outputs import Outputs
from dnc_ext.pipelines.stages import ready_model, result_of
from dnc_ext.settings import Bands, Labeled
from dnc_ext.settings.everyday import Embed, Predict

FEATURES_FORMAT = 1
DECIMALS = 4  # of a confidence

log = logging.getLogger(__name__)


def run_predicting(job: Predict) -> dict[str, Any]:
    """Writes the CSV file too, if the job names one."""
    outputs, bands = Outputs(job), job.given(Bands)
    support, images = (
        load_support(job.support, **job.given(Labeled, Bands)),
        load_images(job.images, **bands),
    )
    model, (classes, _) = ready_model(job), support_classes(support)
    log.info(
        f"Classifying {_counted(images)} by {len(support):,} labeled ones of "
        f"{len(classes)} classes, at size {models.input_spec_of(model).size}"
    )
    found = predict(model, support, images, precision=job.precision)
    rows = zip(found.names, found.classes, found.confidences.tolist(), strict=True)
    predictions = [
        {"file": name, "class": label, "confidence": round(confidence, DECIMALS)}
        for name, label, confidence in rows
    ]
    result = result_of(job, model) | {"classes": classes, "predictions": predictions}
    if job.out:
        with outputs.writing():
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


def run_embedding(job: Embed) -> dict[str, Any]:
    """Writes the features file that docs/formats.md specifies."""
    outputs, images = Outputs(job), load_images(job.images, **job.given(Bands))
    spec = images.input_spec(model := ready_model(job))
    log.info(f"Embedding {_counted(images)}, at size {spec.size}")
    features = require_finite(embed(model, images, precision=job.precision)).cpu().numpy()
    with outputs.writing(), writing_atomically(job.out) as file:
        np.savez(
            file,
            format=FEATURES_FORMAT,
            features=features,
            names=images.names,
            model=models.architecture_of(model) or "",
            **spec.as_json(),
        )
    return result_of(job, model) | {"images": len(features), "width": features.shape[1]}


def load_support(folder: Path, **options: Any) -> ImageSet:
    """The options are those of `load_images`."""
    support = load_images(folder, **options)
    support_classes(support)  # refuses it before a model is loaded
    if not options.get("labels"):
        folders = {path.name for path in folder.expanduser().iterdir() if path.is_dir()}
        for name in sorted(folders - {name.partition("/")[0] for name in support.names}):
            if not is_left_out(name):
                message = f"{folder / name} has no images, so no image will get that class"
                warnings.warn(message, DncWarning, stacklevel=2)
    return support


def _counted(images: ImageSet) -> str:
    return "1 image" if len(images) == 1 else f"{len(images):,} images"
