"""`dnc fit`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from dnc_ext.commands.adapt import adapted_model
from dnc_ext.commands.shared.encoding import encoder_of, skipped, stored_classifier
from dnc_ext.commands.shared.kept import with_kept
from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.commands.shared.stages import ready_model, result_of
from dnc_ext.commands.shared.support import load_labeled, load_support, load_test, reunite
from dnc_ext.data import ImageSet, load_images
from dnc_ext.errors import InputError, counted
from dnc_ext.inference.checking import check_classifier, few_of, require_few_classes
from dnc_ext.inference.classifier import Classifier
from dnc_ext.inference.classifier_file import read_classifier
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.settings.everyday import Fit

log = logging.getLogger(__name__)


def execute(job: Fit) -> dict[str, Any]:
    """Writes the classifier's file. The result has a `check`, unless no label can be held out."""
    outputs, images = Outputs(job), load_images(job.images, **job.reading.given())
    reunite(job, images)
    if job.classifier and read_classifier(job.classifier).layer.multi_label:
        job = job.changed(multi_label=True)
    test = load_test(job, job.test) if job.test else None
    classifier, support = _grown(job, job.classifier) if job.classifier else _fitted(job, images)
    with outputs.writing():
        classifier.save(job.out)
    # As in `dnc check`, other images tell whether the labels were chosen, and so test too hard.
    has_others = not job.classifier and (job.support or len(images) > len(support.images))
    other, check = test or (few_of(images) if has_others else None), None
    try:  # the file is written, so nothing here may fail the command
        seen = classifier.embedded(other, skip_bad=True, progress=True) if other else None
        check = asdict(check_classifier(classifier, seen, is_test=bool(test)))
    except InputError as error:
        log.info(f"note: the classifier cannot be checked: {error}")
    return result_of(job, classifier.encoder.model) | {
        "classes": classifier.classes,
        "labeled": len(classifier.examples),
        "check": check,
        "skipped": skipped([support]),
    }


def _fitted(job: Fit, images: ImageSet) -> tuple[Classifier, Embedded]:
    require_few_classes(support := load_support(job.support or job.images, job))
    if not job.encoding.skip_bad:  # before an adaptation's long work
        support.require_readable()
    encoder = encoder_of(job.encoding, _model(job, images))
    log.info(f"Fitting a classifier to {counted(len(support), 'labeled image')}")
    (known,) = embed_sets(encoder, support, skip_bad=job.encoding.skip_bad)
    return Classifier.of(encoder, known, progress=True).for_maps(known.images), known


def _grown(job: Fit, path: Path) -> tuple[Classifier, Embedded]:
    old = stored_classifier(path, job.network, job.encoding)
    support = load_labeled(job.support or job.images, **job.tables.given(), **job.reading.given())
    more = old.embedded(support, job.encoding.skip_bad, progress=True)
    new = old.joined(more, progress=True)
    added = len(new.examples) - len(old.examples)
    log.info(
        f"Took {counted(len(more.images), 'label')}, so the classifier has {len(new.examples):,} "
        f"({added:+,}), of {len(new.classes):,} classes"
    )
    return new, more


def _model(job: Fit, images: ImageSet) -> nn.Module:
    """With the given adapter, or the one that `dnc label` kept, or else a new one."""
    if job.network.adapter:
        return ready_model(job.network)
    for kept in filter(Path.is_file, job.kept_adapters):
        if (model := with_kept(job.network, kept)) is not None:
            log.info(f"Taking the adapter {kept}")
            return model
        log.info(f"note: {kept} is of another model or size, so this adapts anew")
    return adapted_model(images, job.network, preset=job.preset, skip_bad=job.encoding.skip_bad)
