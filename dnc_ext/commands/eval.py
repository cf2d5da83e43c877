"""Scoring any model or adapter, with a classifier fitted to each episode or with a head."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from dnc_ext import models
from dnc_ext.commands.shared.scores import (
    QUERIES,
    compared,
    described,
    draw_episodes,
    score,
    summaries,
)
from dnc_ext.commands.shared.stages import load_source, ready_model, result_of
from dnc_ext.data import ImageSet, load_images, split_classes
from dnc_ext.data.alike import alike
from dnc_ext.data.benchmarks.cross_domain import BENCHMARKS
from dnc_ext.data.benchmarks.fine_grained import FINE_GRAINED
from dnc_ext.data.class_split import is_split, load_classes
from dnc_ext.errors import InputError, in_context, require_one_of
from dnc_ext.fewshot import Head, Score, evaluate_head, load_head
from dnc_ext.fewshot.episodes import large_classes
from dnc_ext.fewshot.heads import build_head, check_head
from dnc_ext.inference.embedding import embed, map_shape
from dnc_ext.inference.episode_classifiers import check_classifier
from dnc_ext.inference.exposure import without_trained
from dnc_ext.settings.groups import Reading
from dnc_ext.settings.research import Episodic, Eval, Splitting

HEAD_PROTOCOL = {"episodes": 10_000, "queries": 16}

log = logging.getLogger(__name__)


class Subject(NamedTuple):
    model: nn.Module
    head: Head | None
    images: ImageSet
    source: nn.Module | None  # the model without --adapter, with the same input


def execute(job: Eval) -> dict[str, Any]:
    check_classifier(classifier := job.classifier or Splitting.classifier)
    model, head, images, source = load_subject(job, job.encoding.skip_bad, job.reading)
    images = without_trained(model, images)
    given = {k: v for k, v in job.given().items() if k in ("ways", "queries", "episodes", "seed")}
    options = (HEAD_PROTOCOL if head else {"queries": QUERIES}) | given
    needed = max(job.shots) + options["queries"]
    among = large_classes(images.labeling.indices, images.classes, needed, job.ways)
    with in_context(after="; --ways, --shots and --queries size an episode"):
        episodes = draw_episodes(images, job.shots, among=among, **options)
    size = models.input_spec_of(model).size
    log.info(f"Scoring on {len(images):,} images of {len(images.classes)} classes, at size {size}")

    def scores(network: nn.Module) -> dict[str, Score]:
        if head:
            return evaluate_head(network, head, images, episodes, precision=job.encoding.precision)
        return score(embed(network, images, precision=job.encoding.precision), episodes, classifier)

    result = result_of(job, model, classifier=None if head else classifier)
    result["accuracy"] = summaries(after := scores(model))
    if source is not None:
        both = compared(source=scores(source), adapted=after)
        result |= {"source": both["accuracy"]["source"], "gain": both["gain"]}
    counted = {"labeled": len(images), "classes": images.classes}
    result["skipped"] = list(images.skipped)
    return result | {"images": counted, "evaluation": described(episodes)}


def load_subject(job: Episodic, skip_bad: bool, reading: Reading | None = None) -> Subject:
    """The model and the head on the device, and the images to show them."""
    adapter = job.network.adapter
    name, file, head, seen = job.network.model, adapter, None, list[str]()
    if job.head and (Path(job.head).suffix or Path(job.head).is_file()):
        head, seen, in_adapter = load_head(job.head)
        if adapter or (not in_adapter and (name or job.network.weights)):
            raise InputError(f"{job.head} brings the backbone that its head was trained on")
        name, file = (name, Path(job.head)) if in_adapter else (job.head, None)
    elif job.head:
        check_head(job.head)
    images = _images(job, seen)
    if reading and (bands := reading.given()):
        images = load_images(images, **bands)
    whole = job.network.changed(model=name, adapter=file)
    source = load_source(whole) if adapter else None
    model = ready_model(whole, copy.deepcopy(source))
    (images,) = alike(model, images)
    if skip_bad:
        images = images.readable(images.input_spec(model))
    if source is not None:
        spec = models.input_spec_of(model).rgb()
        models.record_input_spec(source.to(models.device_of(model)), spec)
    if job.head:
        channels = map_shape(model, images=len(images))[0]
        if head is None:
            log.info(f"The head {job.head} is untrained; for a trained one, give --head its file")
            head = build_head(job.head, channels)
        head.to(models.device_of(model))
    return Subject(model, head, images, source)


def _images(job: Episodic, seen: Sequence[str]) -> ImageSet:
    if job.tables.labels:
        images = load_images(job.data, layout=job.layout, **job.tables.given())
        if known := set(seen).intersection(images.classes):
            log.info(f"note: the head has seen {len(known)} of these classes, which --labels keeps")
        return images
    if layout := job.layout and job.layout.lower():
        require_one_of("layout", layout, BENCHMARKS | FINE_GRAINED)
    has_split = layout in FINE_GRAINED if layout else is_split(job.data)
    if has_split and job.all_classes and layout not in BENCHMARKS:
        raise InputError(f"{job.data} is read by its split, so --all-classes does not apply")
    if has_split and not job.all_classes:
        log.info("Using the test classes of the split")
        return split_classes(job.data, layout=layout).test
    images = load_images(job.data, layout=job.layout)
    known = set(seen).intersection(images.classes)
    if job.layout and known and not job.all_classes:
        log.info(f"note: the head has seen {len(known)} of these classes, which --layout keeps")
    if job.all_classes or job.layout or not known:
        return images
    if len(images.classes) - len(known) < job.ways:
        raise InputError(
            f"the head has seen {len(known)} of the {len(images.classes)} classes, which leaves "
            f"too few for {job.ways} ways; --all-classes keeps them"
        )
    log.info(f"Leaving out the {len(known)} classes that the head saw; --all-classes keeps them")
    return load_classes(job.data, without=known)
