"""Putting a model to use: predictions and features for a folder of images."""

import logging
from typing import Any

import numpy as np
from torch import nn

from dnc_ext import models
from dnc_ext.data import ImageSet, load_images
from dnc_ext.data.cells import table_of
from dnc_ext.errors import counted, warn
from dnc_ext.files import write_atomically, writing_atomically
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.inference.familiarity import LIMIT
from dnc_ext.inference.prediction import predictions, support_classes
from dnc_ext.ops.build import cache_folder
from dnc_ext.pipelines.labeled import files_of, load_support, reunite
from dnc_ext.pipelines.outputs import Outputs
from dnc_ext.pipelines.placing import sort_into
from dnc_ext.pipelines.stages import ready_model, result_of
from dnc_ext.settings import Bands
from dnc_ext.settings.everyday import Cached, Embed, Predict

FEATURES_FORMAT = 1
COLUMNS = "file", "class", "confidence", "runner_up", "unfamiliar"
DECIMALS = 4  # of a score

log = logging.getLogger(__name__)


def run_predicting(job: Predict) -> dict[str, Any]:
    """Writes the CSV file and the sorted folder too, if the job names them."""
    outputs, images = Outputs(job), load_images(job.images, **job.given(Bands))
    reunite(job, images)
    support, model = load_support(job.support or job.images, job), ready_model(job)
    log.info(
        f"Classifying {counted(len(images), 'image')} by {len(support):,} labeled ones of "
        f"{len(support_classes(support)[0])} classes, at size {models.input_spec_of(model).size}"
    )
    if job.sort_into and job.sort_into.resolve().is_relative_to(job.images.resolve()):
        warn(f"{job.sort_into} lies in {job.images}, so later commands will see each image twice")
    known, new = sets = embedded(job, model, support, images)
    found = predictions(known, new, reject=job.reject)
    if strange := int((found.unfamiliar > LIMIT).sum()):
        fate = "left without a class" if job.reject else "--reject leaves their class empty"
        log.info(f"Like no labeled image: {strange:,} of {len(found):,}; {fate}")
    confidences, unfamiliar = (
        [round(value, DECIMALS) for value in scores.tolist()]
        for scores in (found.confidences, found.unfamiliar)
    )
    rows = zip(found.names, found.classes, confidences, found.runners_up, unfamiliar, strict=True)
    result = result_of(job, model) | {
        "classes": support_classes(known.images)[0],
        "predictions": [dict(zip(COLUMNS, row, strict=True)) for row in rows],
        "skipped": skipped(sets),
    }
    with outputs.writing():
        if job.sort_into:
            files = files_of(new.images, job.images)
            sort_into(job.sort_into, found.names, files, found.classes, job.link)
        if job.out:
            write_atomically(job.out, predictions_csv(result))
    return result


def predictions_csv(result: dict[str, Any]) -> bytes:
    return table_of(COLUMNS, (row.values() for row in result["predictions"]))


def run_embedding(job: Embed) -> dict[str, Any]:
    """Writes the features file that docs/formats.md specifies."""
    outputs, images = Outputs(job), load_images(job.images, **job.given(Bands))
    spec = images.input_spec(model := ready_model(job))
    log.info(f"Embedding {counted(len(images), 'image')}, at size {spec.size}")
    ((images, features, _),) = sets = embedded(job, model, images)
    with outputs.writing(), writing_atomically(job.out) as file:
        np.savez(
            file,
            format=FEATURES_FORMAT,
            features=features.numpy(),
            names=images.names,
            model=models.architecture_of(model) or "",
            **spec.as_json(),
        )
    found = {"images": len(features), "width": features.shape[1], "skipped": skipped(sets)}
    return result_of(job, model) | found


def embedded(job: Cached, model: nn.Module, *sets: ImageSet) -> list[Embedded]:
    cache = None if job.no_cache else cache_folder() / "features"
    return embed_sets(model, *sets, precision=job.precision, cache=cache, skip_bad=job.skip_bad)


def skipped(sets: list[Embedded]) -> list[str]:
    return list(dict.fromkeys(path for each in sets for path in each.images.skipped))
