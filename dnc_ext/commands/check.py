"""`dnc check`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from dnc_ext.commands.shared.encoding import encoder_of, skipped, stored_classifier
from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.commands.shared.stages import ready_model, result_of
from dnc_ext.commands.shared.support import load_labeled, load_support, load_test
from dnc_ext.data import load_images
from dnc_ext.errors import InputError, counted
from dnc_ext.files import write_atomically
from dnc_ext.inference import exposure
from dnc_ext.inference.checking import check_classifier, checked, few_of, require_few_classes
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.inference.encoder import Encoder
from dnc_ext.settings.everyday import Check

log = logging.getLogger(__name__)


class Found(NamedTuple):
    check: dict[str, Any]
    encoder: Encoder
    sets: list[Embedded]


def execute(job: Check) -> dict[str, Any]:
    """Writes the page too, if the job names one."""
    outputs, folder = Outputs(job), job.support or job.images
    if job.classifier:
        found, subjects = _of_classifier(job, job.classifier), [job.classifier]
    else:
        assert folder
        found, subjects = _of_labels(job, folder), list(job.tables.labels or [folder])
    if job.out:
        from dnc_ext.report import check_page  # slow to import

        subject = ", ".join(path.absolute().name for path in subjects)
        page = check_page(found.check, None if job.classifier else found.sets[0].images, subject)
        with outputs.writing():
            write_atomically(job.out, page.encode())
    return result_of(job, found.encoder.model) | found.check | {"skipped": skipped(found.sets)}


def _of_labels(job: Check, folder: Path) -> Found:
    given = [load_support(folder, job), *([load_test(job, job.test)] if job.test else [])]
    require_few_classes(*given)
    if not job.test and job.images and job.has_labels:
        given.append(few_of(load_images(job.images, **job.reading.given())))
    encoder = encoder_of(job.encoding, ready_model(job.network))
    log.info(f"Checking a classifier of {counted(len(given[0]), 'label')}")
    sets = embed_sets(encoder, *given, skip_bad=job.encoding.skip_bad)
    return Found(asdict(checked(encoder, *sets, is_test=bool(job.test))), encoder, sets)


def _of_classifier(job: Check, path: Path) -> Found:
    """The classifier brings its own labels, so any others are a test."""
    classifier = stored_classifier(path, job.network, job.encoding)
    job = job.changed(multi_label=job.tables.multi_label or classifier.layer.multi_label)
    if job.tables.multi_label and not classifier.layer.multi_label:
        raise InputError(f"{path} gives an image one class, so it takes no --multi-label")
    images = job.images and load_images(job.images, **job.reading.given())
    test, folder = job.test and load_test(job, job.test), job.support or job.images
    if not test and folder and (job.has_labels or (images and images.classes)):
        test = load_labeled(folder, **job.tables.given(), **job.reading.given())
        if set(exposure.digests(test)) <= set(classifier.examples.digests):
            log.info("note: the classifier was fitted to these labeled images, so they are no test")
            test = None
    log.info(f"Checking a classifier of {counted(len(classifier.examples), 'label')}")
    other = test or (images and few_of(images))
    sets = [classifier.embedded(other, job.encoding.skip_bad, progress=True)] if other else []
    check = check_classifier(classifier, sets[0] if sets else None, is_test=bool(test))
    return Found(asdict(check), classifier.encoder, sets)
