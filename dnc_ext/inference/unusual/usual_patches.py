"""Memory: what usual images look like, and how far another lies from them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dnc_ext.inference.unusual.patches import Seen
from dnc_ext.inference.unusual.tiling import stitched
from dnc_ext.models.read_out import standardised

FITTED_PATCHES, KEPT_PATCHES = 2**15, 2**12  # for the covariance, and for the search
SEARCHED_AXES = 64  # the widest. Along the others, no usual patch is much nearer than their mean
SHRINKAGE = 0.03  # of the covariance, toward equal variances
DEVIATION_FLOOR = 0.1  # of a statistic's mean deviation: a nearly dead channel would be loud noise
WORST_PATCHES = 8  # a count and not a share, since a defect is no larger in a large image
NEAREST_IMAGES = 3


class Finding(NamedTuple):
    """Of one image."""

    heat: Tensor  # (h, w): each patch's distance from the nearest usual one
    spots: float  # the mean of its worst patches
    whole: float  # its own distance from the nearest usual images
    nearest: int  # the position of the usual image that the model finds most alike


class Memory:
    """A bounded sample of the patches of the `usual` ones among `images`.

    Distances are Mahalanobis's. So what differs among usual patches, such as light or grain, counts
    for little, and what never does counts for much.
    """

    def __init__(self, images: Sequence[Seen], usual: Sequence[int]) -> None:
        from sklearn.neighbors import NearestNeighbors  # slow to import

        self._positions, own = usual, [images[position] for position in usual]
        patches = _sample(own)
        self._centre = patches.mean(0)
        variances, axes = torch.linalg.eigh(torch.cov(patches.T, correction=0).double())
        variances = variances + SHRINKAGE * variances.mean() + 1e-8
        # With this scale, a usual patch lies at about 1, whatever the model's width.
        self._whitening = (axes * (len(axes) * variances).rsqrt()).flip(1).float()
        kept = self._whitened(patches[:KEPT_PATCHES])[:, :SEARCHED_AXES]
        self._search = NearestNeighbors(n_neighbors=1, algorithm="brute").fit(kept.numpy())

        parts = [torch.stack(part) for part in zip(*(each.statistics for each in own), strict=True)]
        deviations = [part.std(0, correction=0) for part in parts]
        deviation = torch.cat([each + DEVIATION_FLOOR * each.mean() for each in deviations])
        self._scaling = torch.cat(parts, 1).mean(0), deviation.where(deviation > 0, 1)
        self._wholes = standardised(parts, *self._scaling)
        self._outputs = torch.stack([each.output for each in own])

    def compare(self, image: Seen) -> Finding:
        rows = self._whitened(image.patches.flatten(0, -2))
        searched, _ = self._search.kneighbors(rows[:, :SEARCHED_AXES].numpy())
        distances = torch.from_numpy(searched[:, 0]).float()
        distances = distances.hypot(rows[:, SEARCHED_AXES:].norm(dim=1))
        heat = stitched(distances.view(image.patches.shape[:-1]))

        whole = standardised([part[None] for part in image.statistics], *self._scaling)
        apart = (self._wholes - whole).norm(dim=1) / math.sqrt(len(image.statistics))
        near = apart.topk(min(NEAREST_IMAGES, len(apart)), largest=False).values
        nearest = self._positions[int((self._outputs @ image.output).argmax())]
        return Finding(heat, _worst(heat), float(near.mean()), nearest)

    def remoteness(self, image: Seen) -> float:
        """How far its worst patches lie from the mean, which a few others like them hardly move."""
        return _worst(self._whitened(image.patches).norm(dim=-1))

    def _whitened(self, patches: Tensor) -> Tensor:
        return (patches.float() - self._centre) @ self._whitening


def _worst(distances: Tensor) -> float:
    return float(distances.flatten().topk(min(WORST_PATCHES, distances.numel())).values.mean())


def _sample(images: Sequence[Seen]) -> Tensor:
    """(n, c) in float32 and in a random order, with as many patches of each image."""
    random, share = torch.Generator().manual_seed(0), math.ceil(FITTED_PATCHES / len(images))

    def drawn(rows: Tensor, count: int | None = None) -> Tensor:
        return rows[torch.randperm(len(rows), generator=random)[:count]]

    return drawn(torch.cat([drawn(each.patches.flatten(0, -2), share) for each in images])).float()
