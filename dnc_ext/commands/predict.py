"""`dnc predict`."""

import logging
from typing import Any

from dnc_ext import models
from dnc_ext.commands.shared.encoding import encoder_of, skipped
from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.commands.shared.placing import sort_into
from dnc_ext.commands.shared.stages import ready_model, result_of
from dnc_ext.commands.shared.support import files_of, load_support, reunite
from dnc_ext.data import load_images
from dnc_ext.data.labels.cells import table_of
from dnc_ext.errors import counted, warn
from dnc_ext.files import write_atomically
from dnc_ext.inference.classifier import Classifier, support_classes
from dnc_ext.inference.embedded import embed_sets
from dnc_ext.inference.familiarity import LIMIT
from dnc_ext.settings.everyday import Predict

COLUMNS = "file", "class", "confidence", "runner_up", "unfamiliar"
DECIMALS = 4  # of a score

log = logging.getLogger(__name__)


def execute(job: Predict) -> dict[str, Any]:
    """Writes the CSV file and the sorted folder too, if the job names them."""
    outputs, images = Outputs(job), load_images(job.images, **job.reading.given())
    reunite(job, images)
    support, model = load_support(job.support or job.images, job), ready_model(job.network)
    log.info(
        f"Classifying {counted(len(images), 'image')} by {len(support):,} labeled ones of "
        f"{len(support_classes(support))} classes, at size {models.input_spec_of(model).size}"
    )
    if job.sort_into and job.sort_into.resolve().is_relative_to(job.images.resolve()):
        warn(f"{job.sort_into} lies in {job.images}, so later commands will see each image twice")
    encoder = encoder_of(job.encoding, model)
    known, new = sets = embed_sets(encoder, support, images, skip_bad=job.encoding.skip_bad)
    found = Classifier.of(encoder, known, progress=True).predictions(new, reject=job.reject)
    if strange := int((found.unfamiliar > LIMIT).sum()):
        fate = "left without a class" if job.reject else "--reject leaves their class empty"
        log.info(f"Like no labeled image: {strange:,} of {len(found):,}; {fate}")
    confidences, unfamiliar = (
        [round(value, DECIMALS) for value in scores.tolist()]
        for scores in (found.confidences, found.unfamiliar)
    )
    rows = zip(found.names, found.classes, confidences, found.runners_up, unfamiliar, strict=True)
    result = result_of(job, model) | {
        "classes": support_classes(known.images),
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
