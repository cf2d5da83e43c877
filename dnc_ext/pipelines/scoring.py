"""Scoring any model or adapter, with a classifier fitted to each episode or with a head."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from dnc_ext import models
from dnc_ext.adapt import load_adapter
from dnc_ext.data import ImageSet, load_images, split_classes
from dnc_ext.data.benchmarks import BENCHMARKS
from dnc_ext.data.class_split import is_split, load_classes
from dnc_ext.data.fine_grained import FINE_GRAINED
from dnc_ext.errors import InputError
from dnc_ext.fewshot import Episodes, Head, Score, evaluate_head, load_head, sample_episodes
from dnc_ext.fewshot.heads import build_head, check_head
from dnc_ext.inference.classifiers import check_classifier
from dnc_ext.inference.embedding import map_shape
from dnc_ext.pipelines.job import Job
from dnc_ext.pipelines.models import load_source
from dnc_ext.pipelines.scoring_job import CLASSIFIER_EPISODES, HEAD_EPISODES, ScoringJob
from dnc_ext.pipelines.stages import check_size, choose_device, gains, score_model, summaries, timed

RESULT_FORMAT = 1


class Subject(NamedTuple):
    model: nn.Module
    head: Head | None
    images: ImageSet
    size: int
    source: nn.Module | None  # the model without --adapter, with the same preprocessing


def run_scoring(job: ScoringJob, say: Callable[[str], None]) -> dict[str, Any]:
    classifier = job.classifier or Job.classifier
    check_classifier(classifier)
    model, head, images, size, source = load_subject(job, say)
    count, queries = HEAD_EPISODES if head else CLASSIFIER_EPISODES
    count = job.episodes or count
    queries = queries if job.queries is None else job.queries
    images.require_labels()
    try:
        episodes = episodes_by_shots(
            images, job.shots, ways=job.ways, queries=queries, episodes=count, seed=job.seed
        )
    except InputError as error:
        raise InputError(f"{error}; --ways, --shots and --queries size an episode") from error
    say(f"Scoring on {len(images):,} images of {len(images.classes)} classes, at size {size}")

    def score(network: nn.Module) -> dict[str, Score]:
        if head:
            found = evaluate_head(network, head, images, episodes, size=size)
        else:
            found = score_model(network, images, size, episodes, classifier, True)
        return {name: found[name] for name in episodes}

    with timed({}, "evaluate"):
        after = score(model)
        before = None if source is None else score(source)
    resolved = {"model": models.architecture_of(model), "size": size}
    return {
        "format": RESULT_FORMAT,
        "settings": asdict(job) | resolved | {"classifier": None if head else classifier},
        "accuracy": summaries(after),
        **({"source": summaries(before), "gain": gains(before, after)} if before else {}),
        "images": {"labeled": len(images), "classes": images.classes},
        "evaluation": {"episodes": count, "ways": job.ways, "queries": queries, "seed": job.seed},
    }


def load_subject(job: ScoringJob, say: Callable[[str], None]) -> Subject:
    """The model and the head on the device, and the images to show them."""
    job.check()
    device = choose_device(job.device)
    name, adapter, head, seen = job.model, job.adapter, None, list[str]()
    if job.head and (Path(job.head).suffix or Path(job.head).is_file()):
        head, seen, in_adapter = load_head(job.head)
        if adapter or (not in_adapter and (name or job.weights)):
            raise InputError(f"{job.head} brings the backbone that its head was trained on")
        name, adapter = (name, Path(job.head)) if in_adapter else (job.head, None)
    elif job.head:
        check_head(job.head)
    images = _images(job, seen, say)
    model, source = load_source(name, job.weights, adapter), None
    if adapter:
        source = copy.deepcopy(model).to(device) if job.adapter else None
        load_adapter(model, adapter)
    if source is not None:
        models.record_preprocessing(source, models.preprocessing_of(model))
    size = models.preprocessing_of(model, job.size).size
    if job.head:
        channels = map_shape(model, size, images=len(images))[0]
        if head is None:
            say(f"The head {job.head} is untrained; for a trained one, give --head its file")
            head = build_head(job.head, channels)
        head.to(device)
    else:
        check_size(model, size)
    return Subject(model.to(device), head, images, size, source)


def episodes_by_shots(
    images: ImageSet, shots: Sequence[int], **options: int
) -> dict[str, Episodes]:
    labels, classes = images.require_labels(), images.classes
    # The most shots first, so that a class too small is told all that it needs.
    drawn = {k: sample_episodes(labels, classes, k, **options) for k in sorted(shots)[::-1]}
    return {f"{k}-shot": drawn[k] for k in sorted(drawn)}


def _images(job: ScoringJob, seen: Sequence[str], say: Callable[[str], None]) -> ImageSet:
    if job.labels:
        images = load_images(job.data, labels=job.labels, layout=job.layout)
        if known := set(seen).intersection(images.classes):
            say(f"note: the head has seen {len(known)} of these classes, which --labels keeps")
        return images
    layout = job.layout and job.layout.lower()
    if layout and layout not in (layouts := BENCHMARKS | FINE_GRAINED):
        raise InputError(f"unknown layout {job.layout!r}; choose from {', '.join(layouts)}")
    has_split = layout in FINE_GRAINED if layout else is_split(job.data)
    if has_split and job.all_classes and layout not in BENCHMARKS:
        raise InputError(f"{job.data} is read by its split, so --all-classes does not apply")
    if has_split and not job.all_classes:
        say("Using the test classes of the split")
        return split_classes(job.data, layout=layout).test
    images = load_images(job.data, layout=job.layout)
    known = set(seen).intersection(images.classes)
    if job.layout and known and not job.all_classes:
        say(f"note: the head has seen {len(known)} of these classes, which --layout keeps")
    if job.all_classes or job.layout or not known:
        return images
    if len(images.classes) - len(known) < job.ways:
        raise InputError(
            f"the head has seen {len(known)} of the {len(images.classes)} classes, which leaves "
            f"too few for {job.ways} ways; --all-classes keeps them"
        )
    say(f"Leaving out the {len(known)} classes that the head has seen; --all-classes keeps them")
    return load_classes(job.data, without=known)
