"""Labeled images choose how much of a training's change is kept. They train nothing."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.data import ImageSet
from dnc_ext.training.student import Student

SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)  # of the way from the source weights to the trained ones


class Choice(NamedTuple):
    kept: float  # the share
    separation: float
    source_separation: float


def keep_best_share(
    student: Student, source: dict[nn.Parameter, Tensor], support: ImageSet
) -> Choice:
    """Moves the weights back toward their `source` values, as far as that tells the support's
    classes apart better."""
    trained = {weight: weight.detach().clone() for weight in source}
    pixels, found = support.store(student.spec, progress=False).to(student.device), {}

    def blend(share: float) -> None:
        for weight, start in source.items():
            weight.detach().copy_(start.lerp(trained[weight], share))

    for share in SHARES:
        blend(share)
        passes = pixels.split(student.images.pass_size)
        features = torch.cat([student.outputs(part) for part in passes]).cpu()
        found[share] = separation(
            F.normalize(features - features.mean(0)), support.labeling.indices
        )
    blend(best := max(found, key=found.__getitem__))
    return Choice(best, found[best], found[0])


def separation(vectors: Tensor, labels: Tensor) -> float:
    """How often an image is closer to one of its own class than to one of another.

    With a few labels this is steadier than an accuracy, since it counts every such triple.
    """
    wins = []
    for row, similarity in enumerate(vectors @ vectors.T):
        same = labels == labels[row]
        others = similarity[~same].sort().values
        same[row] = False
        if same.any():
            wins.append(torch.searchsorted(others, similarity[same]).float().mean() / len(others))
    return torch.stack(wins).mean().item()
