"""Each pixel's features: the model's maps, laid along the image's edges, and the bands themselves.

A pixel takes a weighted mean of the cells around it, in which those of its own colour count most
(joint bilateral upsampling; Kopf et al., 2007). That is linear in the maps, so a linear classifier
can be applied to the few cells first, and no pixel's features are ever formed but a labeled one's.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.errors import InputError
from dnc_ext.inference.maps.windows import Window

RADII = 0, 1, 3, 7  # of the squares over which the bands are averaged
# The lengths of the three parts. docs/results.md says how they were chosen.
MODEL_LENGTH, LEVELS_LENGTH, CONTRASTS_LENGTH = 2**0.5, 0.8, 0.4
SAME_COLOUR = 0.3  # in standard deviations of the bands
LEAST_DEVIATION = 1e-3  # of a band that goes from 0 to 1

Blend = tuple[Tensor, Tensor]  # (N, 16) each: the cells around N pixels, and their weights


@dataclass(frozen=True, eq=False)
class PixelFeatures:
    """The d features are the channels of each map, and then those of each of the `_colours`."""

    mean: Tensor  # (d,) of the channels, over the labeled scenes
    deviation: Tensor

    @classmethod
    def fitted(cls, windows: Iterable[Window]) -> "PixelFeatures":
        """To some windows, of which each counts by its share of data."""
        moments, total = torch.zeros(()).double(), 0.0
        for window in windows:
            parts = [*window.maps, *_colours(window.levels)]
            weight = window.known.float().mean().item()
            moments = moments + weight * torch.cat([_moments(p, window) for p in parts], 1)
            total += weight
        mean, squares = moments / total
        deviations = (squares - mean.square()).clamp_min(0).sqrt().split([*map(len, parts)])
        # A channel that is nearly constant must not be blown up into noise.
        floors = [0.01 * each.mean() + 1e-6 for each in deviations[: len(window.maps)]]
        floors += [LEAST_DEVIATION] * 2 * len(RADII)
        return cls(mean.float(), torch.cat([*map(torch.add, deviations, floors)]).float())

    def at(self, window: Window, pixels: Tensor) -> Tensor:
        """(N, d) for `pixels` (N,), which number the window's row by row."""
        parts = self._parts(window, pixels)
        return torch.cat([_blended(part, blend) if blend else part for part, blend in parts]).T

    def scores(self, window: Window, weight: Tensor) -> Tensor:
        """(classes, tile, tile): `weight` (classes, d) times the features of every pixel."""
        total, done = torch.zeros(len(weight), window.levels[0].numel()), 0
        for part, blend in self._parts(window, slice(None)):
            own = weight[:, done : (done := done + len(part))]
            if blend:
                total += _blended(own @ part, blend)
            else:
                total.addmm_(own, part)
        return total.unflatten(1, window.levels.shape[1:])

    def _parts(
        self, window: Window, pixels: Tensor | slice
    ) -> Iterator[tuple[Tensor, Blend | None]]:
        """Standardised: the cells (c, h · w) of each map, then the pixels' colours (bands, N)."""
        bands, count = len(window.levels), len(window.maps)
        widths = [*map(len, window.maps), *[bands] * 2 * len(RADII)]
        if sum(widths) != len(self.mean):
            raise InputError("the classifier was fitted to a model with other layers or bands")
        means, deviations = self.mean.split(widths), self.deviation.split(widths)
        guide = window.levels / (deviations[count][:, None, None] * SAME_COLOUR)
        blends: dict[int, Blend] = {}
        for maps, mean, deviation in zip(window.maps, means, deviations, strict=False):
            if (cells := maps.shape[1]) not in blends:
                blends[cells] = _blend(guide, cells, pixels)
            rows = F.normalize((maps.flatten(1).T.float() - mean).div_(deviation))
            yield rows.mul_(MODEL_LENGTH / math.sqrt(count)).T, blends[cells]
        lengths = [LEVELS_LENGTH, CONTRASTS_LENGTH] * len(RADII)
        for planes, mean, deviation, length in zip(
            _colours(window.levels), means[count:], deviations[count:], lengths, strict=True
        ):
            scale = length / math.sqrt(bands * len(RADII)) / deviation
            yield (planes.flatten(1)[:, pixels] - mean[:, None]).mul_(scale[:, None]), None


def _colours(levels: Tensor) -> Iterator[Tensor]:
    """For each radius (bands, H, W) twice: the bands' means, and how they differ from each other.

    Brightness varies most, and would hide the differences that tell water from shadow.
    """
    for radius in RADII:
        means = _row_means(_row_means(levels.mT, radius).mT, radius) if radius else levels
        yield means
        yield means - means.mean(0)


def _row_means(planes: Tensor, radius: int) -> Tensor:
    sums, side = F.pad(planes, (radius + 1, radius), "replicate").cumsum(2), 2 * radius + 1
    return (sums[..., side:] - sums[..., :-side]) / side


def _moments(maps: Tensor, window: Window) -> Tensor:
    """(2, c): each channel's mean and mean square, where the window has data."""
    weights = (
        window.known_on(*maps.shape[1:]).flatten().double() + 1e-9
    )  # a sliver may have no cell
    values = maps.flatten(1).double()
    return torch.stack([values @ weights, values.square() @ weights]) / weights.sum()


def _blend(guide: Tensor, cells: int, pixels: Tensor | slice) -> Blend:
    """`guide` is (bands, tile, tile), in units of `SAME_COLOUR`. The map has cells × cells."""
    around, nearness = (each[pixels] for each in _neighbourhoods(guide.shape[1], cells))
    distances = torch.zeros(around.shape)
    for own, theirs in zip(guide, F.adaptive_avg_pool2d(guide, cells), strict=True):
        gaps = theirs.flatten().index_select(0, around.flatten()).view_as(distances)
        distances.addcmul_(gaps.sub_(own.flatten()[pixels, None]), gaps)
    return around, torch.add(nearness, distances, alpha=-0.5 / len(guide)).softmax(1)


@lru_cache(8)
def _neighbourhoods(tile: int, cells: int) -> tuple[Tensor, Tensor]:
    """(tile², 16) each: the 4 × 4 cells around each pixel, and the logarithm of a cubic B-spline,
    which falls smoothly to 0 at their rim, so that no grid shows."""
    centres = (torch.arange(tile) + 0.5) * cells / tile - 0.5
    near = centres.floor()[:, None] + torch.arange(-1, 3)
    gaps = (near - centres[:, None]).abs()
    logs = ((2 - gaps).relu() ** 3 - 4 * (1 - gaps).relu() ** 3).log()
    near = near.clamp(0, cells - 1).int()

    def paired(down: Tensor, across: Tensor) -> Tensor:
        return (down[:, None, :, None] + across[None, :, None, :]).reshape(-1, 16)

    return paired(near * cells, near), paired(logs, logs)


def _blended(cells: Tensor, blend: Blend) -> Tensor:
    """(c, h · w) → (c, N)"""
    around, weights = blend
    return F.embedding_bag(around, cells.T.contiguous(), per_sample_weights=weights, mode="sum").T
