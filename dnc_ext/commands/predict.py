"""`dnc predict`."""

import logging
from pathlib import Path
from typing import Any

from dnc_ext.commands.shared.encoding import network_of, skipped, with_encoder
from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.commands.shared.placing import sort_into
from dnc_ext.commands.shared.support import files_of, load_support, reunite
from dnc_ext.data import ImageSet, load_images
from dnc_ext.data.labels.cells import table_of
from dnc_ext.data.labels.label_lists import NO_LABELS
from dnc_ext.errors import InputError, counted, warn
from dnc_ext.files import write_atomically
from dnc_ext.inference.classifier import Classifier, support_classes
from dnc_ext.inference.classifier_file import read_classifier
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.familiarity import LIMIT
from dnc_ext.settings.everyday import Predict

COLUMNS = "file", "class", "confidence", "runner_up", "unfamiliar"
DECIMALS = 4  # of a score

log = logging.getLogger(__name__)


def execute(job: Predict) -> dict[str, Any]:
    """Writes the CSV file and the sorted folder too, if the job names them."""
    outputs, images = Outputs(job), load_images(job.images, **job.reading.given())
    if job.sort_into and job.sort_into.resolve().is_relative_to(job.images.resolve()):
        warn(f"{job.sort_into} lies in {job.images}, so later commands will see each image twice")
    classifier, sets = (
        _stored(job, job.classifier, images) if job.classifier else _fitted(job, images)
    )
    found, encoder = classifier.predictions(new := sets[-1], reject=job.reject), classifier.encoder
    if strange := int((found.unfamiliar > LIMIT).sum()):
        fate = "left without a class" if job.reject else "--reject leaves their class empty"
        log.info(f"Like no labeled image: {strange:,} of {len(found):,}; {fate}")
    confidences, unfamiliar, *chances = (
        [round(value, DECIMALS) for value in scores.tolist()]
        for scores in (found.confidences, found.unfamiliar, *found.chances.values())
    )
    titles = *COLUMNS, *(f"chance_{label}" for label in found.chances)
    columns = found.names, found.classes, confidences, found.runners_up, unfamiliar, *chances
    result = job.result(model=encoder.architecture, size=encoder.spec.size) | {
        "classes": classifier.classes,
        "predictions": [dict(zip(titles, row, strict=True)) for row in zip(*columns, strict=True)],
        "skipped": skipped(sets),
    }
    with outputs.writing():
        if job.sort_into:
            folders = [[name] for name in found.classes]
            if classifier.layer.multi_label:
                rejected = ((found.unfamiliar > LIMIT) & job.reject).tolist()
                each = zip(found.classes, rejected, strict=True)
                folders = [[""] if out else (own or NO_LABELS).split("|") for own, out in each]
            files = files_of(new.images, job.images)
            sort_into(job.sort_into, found.names, files, folders, job.link)
        if job.out:
            write_atomically(job.out, predictions_csv(result))
    return result


def _fitted(job: Predict, images: ImageSet) -> tuple[Classifier, list[Embedded]]:
    reunite(job, images)
    support = load_support(job.support or job.images, job)
    _announce(images, len(support), support_classes(support))

    def encoded(encoder: Encoder) -> tuple[Classifier, list[Embedded]]:
        sets = embed_sets(encoder, support, images, skip_bad=job.encoding.skip_bad)
        return Classifier.of(encoder, sets[0], progress=True), sets

    return with_encoder(job.network, job.encoding, encoded)


def _stored(job: Predict, path: Path, images: ImageSet) -> tuple[Classifier, list[Embedded]]:
    stored = read_classifier(path)
    if job.tables.multi_label and not stored.layer.multi_label:
        raise InputError(f"{path} gives an image one class, so it takes no --multi-label")
    _announce(images, len(stored.examples), stored.layer.classes)

    def encoded(encoder: Encoder) -> tuple[Classifier, list[Embedded]]:
        classifier = Classifier.restored(encoder, stored)
        return classifier, [classifier.embedded(images, job.encoding.skip_bad, progress=True)]

    return with_encoder(network_of(path, stored, job.network), job.encoding, encoded)


def _announce(images: ImageSet, labeled: int, classes: list[str]) -> None:
    log.info(
        f"Classifying {counted(len(images), 'image')} by {labeled:,} labeled ones of "
        f"{len(classes)} classes"
    )


def predictions_csv(result: dict[str, Any]) -> bytes:
    rows = result["predictions"]
    return table_of(list(rows[0]), (row.values() for row in rows))
