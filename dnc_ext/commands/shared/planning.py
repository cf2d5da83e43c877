"""What a preset picks for these images on this device, and how long the adaptation will take."""

import logging
import time
from typing import Any, TypeVar

import torch
from torch import nn

from dnc_ext import models
from dnc_ext.data import ImageSet
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.recipes.neighbors.outside import Outside
from dnc_ext.recipes.neighbors.recipe import Neighbors
from dnc_ext.settings.everyday import Adapt
from dnc_ext.settings.presets import PRESETS
from dnc_ext.settings.research import Run

TRIAL_PIXELS = 32 * 64 * 64  # in the batch that is timed on a CPU; a GPU takes 16 times as many

Job = TypeVar("Job", Adapt, Run)

log = logging.getLogger(__name__)


def with_preset(job: Job, images: ImageSet, device: torch.device) -> Job:
    """The job, with its preset's choice for each setting that was not given."""
    if job.planning.preset:
        preset, side = PRESETS[job.planning.preset], min(images.tile)
        picked: dict[str, Any] = {"size": preset.size(side, on_gpu=device.type != "cpu")}
        if job.adapting.recipe == "neighbors":
            picked["max_images"] = preset.max_images
            if preset.teacher and not job.planning.teacher:
                picked |= {"teacher": preset.teacher, "teacher_size": preset.teacher_size(side)}
        if not job.network.weights:  # which are ResNet-18's, unless --model says otherwise
            picked["model"] = preset.model
        job = job.filled(**picked)
    job = job.changed(model=job.network.name)
    return job.changed(teacher=None) if job.planning.teacher == "none" else job


def announce(job: Adapt | Run, model: nn.Module, teacher: Outside | None, images: int) -> None:
    """Says what a preset picked, as flags. The time is that of a far domain, without decoding."""
    if not job.planning.preset:
        return
    picked = {"model": job.network.model, "size": job.network.size, "teacher": job.planning.teacher}
    picked |= {"teacher-size": job.planning.teacher_size}
    bank = min(images, job.planning.max_images or Neighbors.max_images)
    picked |= {"max-images": job.planning.max_images if bank < images else None}
    text = " ".join(f"--{name} {value}" for name, value in picked.items() if value)
    if job.adapting.recipe == "neighbors":
        steps = job.adapting.stepping.steps or Neighbors.default_steps(bank, 0)
        size = models.input_spec_of(model, job.network.size).size
        work = Neighbors.work(
            bank, steps, job.adapting.stepping.batch_size or Neighbors.batch_size, size
        )
        work += images if job.planning.max_images and bank < images else 0
        seconds = work * _seconds_an_image(model, size)
        if teacher and (outside := teacher.model_for(models.device_of(model))) is not None:
            seconds += bank * _seconds_an_image(outside, teacher.size)
        text += f"; up to {steps:,} steps, in about {max(1, round(seconds / 60)):,} min"
    log.info(f"The preset {job.planning.preset} takes {text}")


@torch.no_grad()
def _seconds_an_image(model: nn.Module, size: int) -> float:
    spec, device = models.input_spec_of(model, size), models.device_of(model)
    count = max(2, TRIAL_PIXELS * (1 if device.type == "cpu" else 16) // spec.size**2)
    shape = count, spec.size, spec.size, spec.channels
    batch = spec.normalize(torch.zeros(shape, dtype=torch.uint8, device=device))
    network = FastPath(model, "auto", fixed=True)
    for _ in range(2):  # the first call also traces the model and packs its filters
        started = time.perf_counter()
        models.features(network, batch).sum().item()
    return (time.perf_counter() - started) / count
