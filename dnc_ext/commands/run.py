"""`dnc run`: split, adapt, score the source and the adapted model, and save."""

import copy
import logging
from dataclasses import asdict
from typing import Any

from torch import Tensor

from dnc_ext import distributed, models
from dnc_ext.adapt import save_adapter
from dnc_ext.commands.adapt import adapt_as_asked, check_names
from dnc_ext.commands.shared.outputs import Outputs, write_result
from dnc_ext.commands.shared.planning import with_preset
from dnc_ext.commands.shared.scores import (
    compared,
    described,
    fitting_episodes,
    score,
    split_images,
    summaries,
)
from dnc_ext.commands.shared.stages import joined, timed
from dnc_ext.data import ImageSet, as_labeled, load_digits, load_images
from dnc_ext.errors import InputError, in_context
from dnc_ext.files import write_atomically
from dnc_ext.inference import embed
from dnc_ext.inference.checking import check_features
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.episode_classifiers import check_classifier
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.near_copies import near_copies
from dnc_ext.report import report_page
from dnc_ext.settings.research import Run

# A digit that is cut in half, or mirrored, is another.
FOR_DIGITS: dict[str, Any] = {"size": 32, "flip": False, "min_crop": 0.8}
CHECKED_IMAGES, CHECKED_CLASSES = 1000, 200  # the most, in the check of all classes at once

log = logging.getLogger(__name__)


def execute(job: Run) -> dict[str, Any] | None:
    """Does the job, writes its files, and returns the content of result.json.

    Training comes before both scores, so that a run that resumes it repeats nothing long. Under
    torchrun all ranks train. Rank 0 alone then scores and writes; the others return None.
    """
    outputs = Outputs(job)
    check_classifier(job.splitting.classifier)
    check_names(job.adapting, job.algorithm)
    with joined(job.network.device) as device:
        if job.data:
            options = job.tables.given() | job.reading.given()
            images = load_images(job.data, layout=job.layout, skip_bad=job.skip_bad, **options)
        else:
            images, job = load_digits(), job.filled(**FOR_DIGITS)
        unlabeled, labeled = split_images(images, job.splitting.unlabeled)
        as_labeled(labeled)
        aside = f"with {len(unlabeled):,} of {len(images):,} images set aside by --unlabeled, "
        with in_context(aside, "; for smaller episodes, use dnc adapt and then dnc eval"):
            episodes = fitting_episodes(labeled)
        job = with_preset(job, unlabeled, device)
        source = models.load_backbone(job.network.name, job.network.weights)
        model = copy.deepcopy(source).to(device)
        result, source_atoms, read_out = adapt_as_asked(
            job, model, unlabeled, None, job.checkpoint, needed_later=labeled
        )
        if not distributed.leads():
            return None

    log.info(f"Scoring both models on {len(labeled):,} images of {len(labeled.classes)} classes")
    with timed(result["seconds"], "evaluate"):
        labeled = labeled.read_as(spec := models.input_spec_of(model))
        precision, trained = job.adapting.stepping.precision or "auto", result["training"]["steps"]
        # With more bands than the source model takes, its read-out needs the wider first layer.
        if not spec.visible:
            models.record_read_out(source, read_out)
        encoder = Encoder(source.to(device), labeled.input_spec(source, spec.size), precision)
        before, read = encoder.plain_and_read_out(labeled, True)
        after = (
            read if read is not None and not trained else embed(model, labeled, precision=precision)
        )
        scores = [score(rows, episodes, job.splitting.classifier) for rows in (before, after)]
        if read is not None:
            alone = score(read, episodes, job.splitting.classifier) if trained else scores[1]
            result["read_out"] = {
                "accuracy": summaries(alone),
                "gain": compared(source=scores[0], read_out=alone)["gain"],
                "added_by_training": compared(read_out=alone, adapted=scores[1])["gain"],
            }
        result["check"] = checks(labeled, source=before, adapted=after)
    result |= compared(source=scores[0], adapted=scores[1])
    result["worse"] = worse(result["gain"])
    result["images"] |= {"labeled": len(labeled), "classes": labeled.classes}
    result["skipped"] += images.skipped
    result["evaluation"] = {"classifier": job.splitting.classifier} | described(episodes)
    adapter_file, result_file, report_file = job.files
    with outputs.writing():
        save_adapter(model, adapter_file)
        write_result(result_file, result)
        features = {"source_features": before, "adapted_features": after}
        page = report_page(result, model, labeled, source_atoms=source_atoms, **features)
        write_atomically(report_file, page.encode())
    return result


def worse(gains: dict[str, dict[str, float]]) -> str | None:
    """A sentence, if the adapter lost on average, or clearly at any number of shots."""
    clear = any(gain["mean"] < -gain["ci95_images"] for gain in gains.values())
    if not clear and sum(gain["mean"] for gain in gains.values()) >= 0:
        return None
    changes = " and ".join(f"{gain['mean']:+.2f} points {name}" for name, gain in gains.items())
    if clear:
        return f"The adapter is worse than the source model: {changes}. Use the model without it."
    return (
        f"The adapter scored worse than the source model, though within the intervals: {changes}. "
        "Nothing here speaks for using it."
    )


def checks(images: ImageSet, **features: Tensor) -> dict[str, Any] | None:
    """What `dnc check` says of each model, on a fixed random choice of the images."""
    if len(images.classes) > CHECKED_CLASSES:
        return None
    few = images.at_most(CHECKED_IMAGES // len(images.classes))
    positions = {name: position for position, name in enumerate(images.names)}
    rows = [positions[name] for name in few.names]
    chosen = {model: each[rows].cpu() for model, each in features.items()}
    # The same for each model.
    copies = near_copies([few], few.labeling, next(iter(chosen.values())))
    try:
        found = {
            model: check_features(Examples.bare(each, few.labeling, few.names, copies), random=True)
            for model, each in chosen.items()
        }
    except InputError as error:  # features that have collapsed are all copies of one
        log.info(f"note: the classes cannot be checked: {error}")
        return None
    return {model: asdict(each) for model, each in found.items()}
