"""From unlabeled images to an adapted model: all of `dnc adapt`, and the middle of `dnc run`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dnc_ext import distributed, models
from dnc_ext.adapt import check_method, prepare, save_adapter
from dnc_ext.data import ImageSet, load_images
from dnc_ext.errors import InputError
from dnc_ext.layers import AtomConv2d
from dnc_ext.ops.conv import check_algorithm
from dnc_ext.ops.lasso import check_l1
from dnc_ext.pipelines.job import AdaptJob
from dnc_ext.pipelines.stages import (
    Say,
    check_size,
    choose_device,
    dropping_if_empty,
    ready_backend,
    timed,
)
from dnc_ext.recipes import conform, needs_source
from dnc_ext.recipes.unlabeled import bank_of, check_protocol
from dnc_ext.report import atoms_of

RESULT_FORMAT = 1
DIGITS_SIZE = 32
DIGITS_MIN_CROP = 0.8  # a digit cut in half, or mirrored, is another


class Adapted(NamedTuple):
    source: nn.Module
    model: nn.Module
    source_atoms: dict[str, Tensor]  # as they were before training
    size: int
    result: dict[str, Any]  # what both commands report


def run_adapting(job: AdaptJob, say: Say) -> dict[str, Any] | None:
    """Writes the adapter. Under torchrun all ranks train, and all but rank 0 return None."""
    outputs = job.check()
    with started(job, say) as (device, say):
        assert job.data
        images = load_images(job.data)
        if len(images) < 2:
            raise InputError(f"{job.data} has one image, but training needs two")
        adapted = adapt(job, images, device, say)
        if not distributed.leads():
            return None
    outputs.begin()
    save_adapter(adapted.model, job.adapter_path)
    outputs.finish()
    return adapted.result


@contextmanager
def started(job: AdaptJob, say: Say) -> Iterator[tuple[torch.device, Say]]:
    """Checks the job's names and joins any other ranks. Yields the device, and rank 0's `say`."""
    check_algorithm(job.algorithm)
    check_method(job.method, job.algorithm)
    check_l1(job.l1)
    check_protocol(job.recipe, job.protocol)
    if needs_source(job.recipe) and not job.source:
        raise InputError(f"the recipe {job.recipe} needs --source: a folder of labeled images")
    if job.source and not needs_source(job.recipe):
        raise InputError(f"the recipe {job.recipe} takes no --source")
    with distributed.joined(choose_device(job.device)) as device:
        yield device, say if distributed.leads() else lambda text: None


def adapt(
    job: AdaptJob,
    unlabeled: ImageSet,
    device: torch.device,
    say: Say,
    needed_later: ImageSet | None = None,
) -> Adapted:
    """Whatever can be refused is refused before the first long stage, and so is any bad file among
    the images that train or are `needed_later`. No other image is decoded.
    """
    source = models.load_backbone(job.model, job.weights)
    size = job.size or (models.preprocessing_of(source).size if job.data else DIGITS_SIZE)
    check_size(source, size)
    options = _training_options(job, size)
    bank = bank_of(unlabeled, job.recipe)
    seconds: dict[str, float] = {}
    with timed(seconds, "decode"):
        bank.require_room(size)
        # On every rank, so that none waits for another long enough to time out.
        for part in filter(None, (needed_later, bank, options.get("source"))):
            part.pixels(size, progress=distributed.leads())
    backend = ready_backend(device, job.algorithm)

    with timed(seconds, "divide"):
        model = copy.deepcopy(source).to(device)
        division = prepare(model, job.method, l1=job.l1, seed=job.seed, algorithm=job.algorithm)
    source_atoms = atoms_of(model)
    share = "" if bank is unlabeled else f"a random {len(bank):,} of "
    say(
        f"Adapting {division.trainable:,} values of {job.model} on {share}{len(unlabeled):,} "
        f"unlabeled images, at size {size}, on {device}"
    )
    if job.checkpoint_path.exists():
        say(f"Resuming from {job.checkpoint_path}")
    with timed(seconds, "conform"), dropping_if_empty(job.checkpoint_path):
        training = conform(model, bank, job.recipe, checkpoint=job.checkpoint_path, **options)
    for note in training.notes:
        say(f"note: {note}")
    resolved = {"size": size, "steps": training.steps, "flip": training.flip, "device": str(device)}
    result = {
        "format": RESULT_FORMAT,
        "settings": asdict(job) | resolved,
        "backend": backend,
        "algorithms": {
            name: layer.plan._asdict()
            for name, layer in model.named_modules()
            if isinstance(layer, AtomConv2d) and layer.plan
        },
        "seconds": seconds,
        "images": {"unlabeled": len(unlabeled)},
        "division": asdict(division),
        "training": asdict(training),
    }
    return Adapted(source, model, source_atoms, size, result)


def _training_options(job: AdaptJob, size: int) -> dict[str, Any]:
    names = "steps", "seed", "batch_size", "protocol", "rotate"
    options = {"size": size, **{name: getattr(job, name) for name in names}}
    options["flip"] = bool(job.data) if job.flip is None else job.flip
    if not job.data:
        options["min_crop"] = DIGITS_MIN_CROP
    if job.source:
        options["source"] = source = load_images(job.source).at_most(job.source_per_class)
        source.require_labels()
        source.require_room(size, "give --source-per-class, or a smaller --size")
    return options
