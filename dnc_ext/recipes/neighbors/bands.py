"""What the teacher learns of the bands that an RGB model has never seen."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from dnc_ext.models import InputSpec
from dnc_ext.progress import Progress
from dnc_ext.recipes.neighbors.describe import VIEWS, Description, describe
from dnc_ext.training.student import Student

MOST_TRIPLES = 3
BANDS_FAR = 0.75  # at least: the judge sees only the visible bands, and the others are all new


def with_false_colours(
    student: Student, own: Description, turn: bool, progress: Progress
) -> Description:
    """`own`, with the other bands' inner statistics, shown three at a time as if they were RGB."""
    if not (visible := student.spec.visible):
        return own
    means, deviations = list(own.means), list(own.deviations)
    for triple in triples(student.spec.channels, visible):
        other = describe(student, partial(_shown, list(visible), triple, "upright"), progress)
        if turn:
            turned = partial(_shown, list(visible), triple, "turned")
            other = other.averaged_with(describe(student, turned, progress))
        means += other.means
        deviations += other.deviations
    # The model's statistics are nearly blind to a band's level. More say than this costs accuracy.
    levels = torch.cat([part.float().mean((1, 2)) for part in student.images.passes()])
    means += [levels] * (len(own.means) // 3 + 1)
    return Description(means, deviations, own.output)


def triples(channels: int, visible: tuple[int, ...]) -> list[list[int]]:
    """Each spans the other bands, since neighbours in a spectrum would give a grey picture."""
    others = [channel for channel in range(channels) if channel not in visible]
    pool = [*others, *visible][: max(3, len(others))]  # infrared, red and green, for four bands
    count = min(MOST_TRIPLES, -(-len(pool) // 3))
    chosen = np.linspace(0, len(pool) - 1, 3 * count).round().astype(int)
    return np.take(pool, chosen.reshape(3, count).T).tolist()


def colours_of(spec: InputSpec) -> np.ndarray:
    """Which of a picture's three colours fills each channel."""
    colours = np.arange(spec.channels) % 3
    if spec.visible:
        colours[list(spec.visible)] = range(3)
    return colours


def shown_of(spec: InputSpec) -> np.ndarray:
    """0 for each added band: the source model knew nothing of those, so has nothing to forget."""
    return np.isin(range(spec.channels), spec.visible or range(spec.channels))


def _shown(visible: list[int], triple: list[int], view: str, pixels: Tensor) -> Tensor:
    shown = pixels.clone()
    shown[..., visible] = pixels[..., triple]
    return VIEWS[view](shown)
