"""Trains a source model on labeled images, and writes its weights."""

import logging
from dataclasses import replace
from typing import Any

from dnc_ext import distributed, models
from dnc_ext.commands.shared.outputs import Outputs, dropping_if_empty
from dnc_ext.commands.shared.stages import check_size, joined, untrained
from dnc_ext.data import ImageSet, load_images
from dnc_ext.errors import InputError
from dnc_ext.inference import embed
from dnc_ext.recipes.supervised import Supervised
from dnc_ext.settings.research import Pretrain
from dnc_ext.training import reusing_memory, train
from dnc_ext.training.recipe import Settings
from dnc_ext.training.student import Student


def execute(job: Pretrain) -> dict[str, Any] | None:
    """Resumes from the job's checkpoint, if any, and removes it once the file is written.

    Under torchrun all ranks train. Rank 0 alone then writes and scores; the others return None.
    """
    outputs, (images, held_out) = Outputs(job), _images(job)
    model = untrained(job.model, job.seed)
    spec = images.input_spec(model, job.size)
    check_size(model, spec.size)
    batch_size = min(job.batch_size, len(images))
    epoch_steps = len(images) // batch_size
    with joined(job.device) as device, dropping_if_empty(job.checkpoint), reusing_memory():
        settings = Settings(
            steps=job.epochs * epoch_steps,
            batch_size=batch_size,
            seed=job.seed,
            augmentation=replace(Supervised.augmentation, min_crop=job.min_crop),
            learning_rate=job.learning_rate,
            progress=True,
        )
        pixels = images.pixels(spec, progress=settings.progress)
        if held_out:  # now, so that a bad file is not found at the end
            held_out.store(spec, progress=settings.progress)
        logging.getLogger(__name__).info(
            f"Training {job.model} on {len(images):,} images of {len(images.classes)} classes, "
            f"at size {spec.size}, on {device}"
        )
        student = Student(model.to(device), pixels, spec, job.precision or "auto")
        recipe = Supervised(student, settings, images.labeling.indices, len(images.classes))
        training = train("supervised", recipe, checkpoint=job.checkpoint)
        if not distributed.leads():
            return None
    score = None
    with outputs.writing():
        models.save_weights(model, job.model, job.out)
        if held_out:
            found = recipe.classifier(embed(model, held_out)).argmax(1)
            correct = found.cpu() == held_out.labeling.indices
            score = {"images": len(held_out), "accuracy": 100 * correct.double().mean().item()}
    loss = sum(training.losses[-epoch_steps:]) / epoch_steps
    result = job.result(size=spec.size, device=str(device))
    return result | {"classes": images.classes, "loss": loss, "held_out": score}


def _images(job: Pretrain) -> tuple[ImageSet, ImageSet | None]:
    images = load_images(job.data, layout=job.layout)
    images, held_out = images.hold_out(job.held_out) if job.held_out else (images, None)
    if len(images.labeling.indices.unique()) < 2:
        raise InputError(f"pretraining needs two classes, but the images of {job.data} have one")
    return images, held_out
