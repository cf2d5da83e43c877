"""`dnc tune`."""

from pathlib import Path
from typing import Any

import torch

from dnc_ext.adapt import prepare
from dnc_ext.devices import choose_device
from dnc_ext.errors import InputError
from dnc_ext.models import build, input_spec_of, load_backbone, trying_size
from dnc_ext.ops import native
from dnc_ext.ops.conv import card, timings, tuner
from dnc_ext.settings.machine import Tune
from dnc_ext.training.kernel_timing import layer_shapes
from dnc_ext.training.student import Student

VIEWS = (1, 2, 4)  # for each image of a step: alone, in pairs, and beyond


def execute(job: Tune) -> dict[str, Any]:
    device = choose_device(job.device)
    if native.backend(device) != "cuda":
        raise InputError(f"only a CUDA GPU needs tuning, and the device is {device}")
    native.library("cuda")  # raises with the remedy
    # Only the shapes count, so nothing is downloaded.
    local = Path(job.model).is_file()
    model = load_backbone(job.model) if local else build(job.model, pretrained=False)
    prepare(model.to(device).eval(), job.method)
    spec = input_spec_of(model, job.size)
    pixels = torch.zeros(2, spec.size, spec.size, spec.channels, dtype=torch.uint8)
    student = Student(model, pixels, spec, job.precision or "auto")
    batches = {views * job.batch_size for views in VIEWS} | {student.images.pass_size}
    with trying_size(spec.size):
        shapes = layer_shapes(student, sorted(batches))
    if not tuner.candidates(shapes, device):
        raise InputError(
            f"nothing to tune: the kernels need a GPU of compute capability 8.0 or later, and a "
            f"method with atoms; this is {card.card_of(device).name} and {job.method}"
        )
    tuned = tuner.tune(shapes, device)
    layers = {timings.layer_of(shape) for shape in shapes}
    tuned.costs = {layer: costs for layer, costs in tuned.costs.items() if layer in layers}
    return job.result(size=spec.size) | {
        "file": str(timings.tuned_path(card.card_of(device))),
        "winners": tuner.winners(tuned),
        "disabled": tuned.disabled,
    }
