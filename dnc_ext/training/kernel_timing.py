"""A training that is long enough to gain first has the GPU's kernels timed for its model."""

import logging
import time
from collections.abc import Iterable

import torch

from dnc_ext.models import evaluating
from dnc_ext.ops import native
from dnc_ext.ops.conv import tuner
from dnc_ext.ops.conv.kernel import ConvShape
from dnc_ext.ops.conv.table import recording_shapes
from dnc_ext.training.student import Student

WORTHWHILE_SECONDS = 600  # tuning takes about a minute, and saves a tenth of a step or more
STEP_PASSES = 3  # a step costs about as much as so many forward passes


def layer_shapes(student: Student, batches: Iterable[int]) -> list[ConvShape]:
    """Each convolution that `auto` decides on, at each of these batches."""
    with recording_shapes() as shapes:
        _forward_seconds(student, 1)
    return [shape._replace(batch=batch) for shape in dict.fromkeys(shapes) for batch in batches]


def tune_if_worthwhile(student: Student, views: int, steps: int) -> None:
    """Times the layers that this machine has no timings for, or else says how to.

    A short training checks only those for which a shipped table promises a gain.
    """
    if native.backend(student.device) != "cuda":
        return
    shapes = tuner.unmeasured(layer_shapes(student, [views]), student.device)
    if not shapes:
        return
    seconds = min(_forward_seconds(student, views) for _ in range(2))
    if seconds * STEP_PASSES * steps >= WORTHWHILE_SECONDS:
        tuner.tune(shapes, student.device, again=False)
    elif promising := tuner.promising(shapes, student.device):
        tuner.tune(promising, student.device, again=False)
    else:
        logging.getLogger(__name__).info(
            f"Convolving with cuDNN; `dnc tune --size {student.spec.size}` with this --model "
            "looks for faster kernels on this GPU, once"
        )


@torch.no_grad()
def _forward_seconds(student: Student, views: int) -> float:
    spec, start = student.spec, time.perf_counter()
    pixels = torch.zeros(views, spec.size, spec.size, spec.channels, device=student.device)
    with evaluating(student.model):
        student.features(pixels.to(student.dtype).permute(0, 3, 1, 2))
    torch.get_device_module(student.device).synchronize(student.device)
    return time.perf_counter() - start
