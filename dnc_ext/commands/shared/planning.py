"""What a preset picks for these images on this device, and how long the adaptation will take."""

import logging
import time
from typing import Any, TypeVar

import torch
from torch import nn

from dnc_ext import distributed, models
from dnc_ext.adapt.methods import is_papers
from dnc_ext.data import ImageSet
from dnc_ext.inference.encoder import Encoder
from dnc_ext.recipes.neighbors.enlarged import enlarged_size
from dnc_ext.recipes.neighbors.options import USUAL_IMAGES, NeighborsOptions
from dnc_ext.recipes.neighbors.plan import plan_for
from dnc_ext.recipes.neighbors.recipe import Neighbors
from dnc_ext.recipes.neighbors.teacher import views_of
from dnc_ext.recipes.options import Options
from dnc_ext.settings import RESNET18
from dnc_ext.settings.everyday import Adapt
from dnc_ext.settings.groups import Preparing
from dnc_ext.settings.presets import DEFAULT_PRESET, PRESETS, READ_PIXELS, Preset
from dnc_ext.settings.research import Run

TRIAL_PIXELS = 32 * 64 * 64  # in the batch that is timed on a CPU; a GPU takes 16 times as many
SAMPLE_IMAGES = 600  # fewer often fail to show that a domain is far
TRAINING_PASSES = 2.5  # what a view costs in a step, in forward passes

Job = TypeVar("Job", Adapt, Run)

log = logging.getLogger(__name__)


def with_preset(job: Job, images: ImageSet, device: torch.device) -> Job:
    """The job, with its preset's choice for each setting that was not given."""
    how, network = job.adapting, job.network
    ours = how.recipe == "neighbors" and not is_papers(how.preparing.method)
    if isinstance(job, Adapt) and ours and not (network.model or network.weights):
        job = job.filled(preset=DEFAULT_PRESET)
    if job.planning.preset:
        job = job.filled(**_picks(job, PRESETS[job.planning.preset], images, device))
    job = job.filled(model=RESNET18)
    return job.changed(teacher=None) if job.planning.teacher == "none" else job


def _picks(job: Job, preset: Preset, images: ImageSet, device: torch.device) -> dict[str, Any]:
    how, network, on_gpu = job.adapting, job.network, device.type != "cpu"
    size = network.size or preset.size(min(images.tile), on_gpu)
    # Weights are ResNet-18's, unless --model says otherwise.
    picks: dict[str, Any] = {"size": size, "model": None if network.weights else preset.model}
    if how.recipe != "neighbors":
        return picks
    # A choice of what trains, or of how, asks for a training.
    if how.preparing.method != Preparing.method or how.stepping.steps or how.stepping.learning_rate:
        return picks | preset.training(size, on_gpu)
    if not preset.trains:
        return picks | {"steps": 0}
    may_change = preset.near_model and not (network.model or network.weights)
    if may_change and not _is_far(preset.model, images, size, device, job.skip_bad):
        return picks | {"model": preset.near_model, "steps": 0}
    return picks | preset.training(size, on_gpu)


def _is_far(name: str, images: ImageSet, size: int, device: torch.device, skip_bad: bool) -> bool:
    """As the recipe would find, but from a sample."""
    spec = images.input_spec(model := models.load_backbone(name).to(device), size, widen=True)
    if spec.visible:  # only a training gives the model the further bands
        return True
    sample = (images.split(SAMPLE_IMAGES)[0] if len(images) > SAMPLE_IMAGES else images).quiet()
    sample = sample.readable(spec).quiet() if skip_bad else sample
    description = Encoder(model, spec, "auto").describe_set(sample, distributed.leads())
    return distributed.shared(plan_for(views_of(description)).is_far)


def usual_images(job: Adapt | Run, device: torch.device) -> int:
    """How many random images are taken, without --max-images."""
    preset, size = PRESETS.get(job.planning.preset or ""), job.network.size
    if preset and preset.sizes is None and size and device.type == "cpu":
        return min(USUAL_IMAGES, max(READ_PIXELS // size**2, SAMPLE_IMAGES))
    return USUAL_IMAGES


def announce(job: Adapt | Run, model: nn.Module, options: Options, images: int) -> None:
    """Says what a preset picked, as flags. The time is that of a far domain, without decoding."""
    if not job.planning.preset:
        return
    size, stepping = models.input_spec_of(model, job.network.size).size, job.adapting.stepping
    picked = {"model": job.network.model, "size": size, "teacher": job.planning.teacher}
    picked |= {"teacher-size": job.planning.teacher_size, "batch-size": stepping.batch_size}
    text = " ".join(f"--{name} {value}" for name, value in picked.items() if value)
    if isinstance(options, NeighborsOptions):
        taken = min(images, options.max_images or options.usual_images)
        steps = Neighbors.default_steps(taken, 0) if stepping.steps is None else stepping.steps
        views = steps * 2 * (stepping.batch_size or Neighbors.batch_size)
        passes = taken * (2 if steps else 1) + views * TRAINING_PASSES
        passes += taken * (enlarged_size(size) / size) ** 2 if not options.second else 0
        passes += images if options.max_images and taken < images else 0
        seconds = passes * _seconds_an_image(model, size)
        if options.second and (second := options.second.model_on(models.device_of(model))):
            seconds += taken * _seconds_an_image(second, options.second.size)
        work = f"up to {steps:,} steps" if steps else "the read-out alone"
        text += f"; {work}, in about {max(1, round(seconds / 60)):,} min"
    log.info(f"The preset {job.planning.preset} takes {text}")


def _seconds_an_image(model: nn.Module, size: int) -> float:
    encoder = Encoder(model, spec := models.input_spec_of(model, size), "auto")
    count = max(2, TRIAL_PIXELS * (1 if encoder.device.type == "cpu" else 16) // spec.size**2)
    batch = torch.zeros(count, spec.size, spec.size, spec.channels, dtype=torch.uint8)

    def timed(x: torch.Tensor) -> float:
        started = time.perf_counter()
        encoder.features(x).sum().item()
        return time.perf_counter() - started

    # The first call also traces the model and packs its filters.
    return min(encoder.run([batch] * 2, timed)) / count
