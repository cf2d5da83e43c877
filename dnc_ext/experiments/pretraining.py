"""Trains a source model on labeled images, and writes its weights."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from dnc_ext import distributed, models
from dnc_ext.data import ImageSet, load_images
from dnc_ext.errors import InputError
from dnc_ext.experiments.pretrain_job import PretrainJob
from dnc_ext.inference import embed
from dnc_ext.pipelines.outputs import Outputs
from dnc_ext.pipelines.stages import check_size, choose_device, dropping_if_empty, timed
from dnc_ext.recipes.supervised import Supervised
from dnc_ext.training import train
from dnc_ext.training.recipe import Settings
from dnc_ext.training.student import Student

RESULT_FORMAT = 1


def run_pretraining(job: PretrainJob, say: Callable[[str], None]) -> dict[str, Any] | None:
    """Resumes from the job's checkpoint, if any, and removes it once the file is written.

    Under torchrun all ranks train. Rank 0 alone then writes and scores; the others return None.
    """
    outputs = job.check()
    with distributed.joined(choose_device(job.device)) as device:
        return _run(job, outputs, device, say if distributed.leads() else lambda text: None)


def _run(
    job: PretrainJob, outputs: Outputs, device: torch.device, say: Callable[[str], None]
) -> dict[str, Any] | None:
    images, held_out = _images(job)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(job.seed)
        model = models.build(job.model, pretrained=False).eval()
    preprocessing = models.preprocessing_of(model, job.size)
    check_size(model, preprocessing.size)
    batch_size = min(job.batch_size, len(images))
    epoch_steps = len(images) // batch_size
    settings = Settings(
        steps=job.epochs * epoch_steps,
        batch_size=batch_size,
        seed=job.seed,
        augmentation=replace(Supervised.augmentation, min_crop=job.min_crop),
        learning_rate=job.learning_rate,
        progress=True,
    )
    with timed({}, "pretraining"), dropping_if_empty(job.checkpoint_path):
        pixels = images.pixels(preprocessing.size, progress=settings.progress)
        if held_out:  # now, so that a bad file is not found at the end
            held_out.pixels(preprocessing.size, progress=settings.progress)
        say(
            f"Training {job.model} on {len(images):,} images of {len(images.classes)} classes, "
            f"at size {preprocessing.size}, on {device}"
        )
        # Weights in the views' layout, or every convolution would reorder its own at each step.
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        student = Student(model, pixels, preprocessing)
        recipe = Supervised(student, settings, images.require_labels(), len(images.classes))
        training = train("supervised", recipe, checkpoint=job.checkpoint_path)
    if not distributed.leads():
        return None
    outputs.begin()
    models.save_weights(model, job.model, job.out)
    score = None
    if held_out:
        found = recipe.classifier(embed(model, held_out)).argmax(1)
        correct = found.cpu() == held_out.require_labels()
        score = {"images": len(held_out), "accuracy": 100 * correct.double().mean().item()}
    outputs.finish()
    return {
        "format": RESULT_FORMAT,
        "settings": asdict(job) | {"size": preprocessing.size, "device": str(device)},
        "classes": images.classes,
        "loss": sum(training.losses[-epoch_steps:]) / epoch_steps,
        "held_out": score,
    }


def _images(job: PretrainJob) -> tuple[ImageSet, ImageSet | None]:
    images = load_images(job.data, layout=job.layout)
    images, held_out = images.hold_out(job.held_out) if job.held_out else (images, None)
    if len(images.require_labels().unique()) < 2:
        raise InputError(f"pretraining needs two classes, but the images of {job.data} have one")
    return images, held_out
