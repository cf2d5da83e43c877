"""At what size images are looked at, and how a large or long one is cut into square tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.settings import MOST_TILES

LEAST_SIZE, LARGEST_SIZE = 128, 336  # past that, tiles cost a transformer less than one input
ENLARGING = 1.75  # of a small image, so that a defect fills more of a patch
SHRINKING = 1.5  # of a large one, before the number of its tiles is rounded
WIDEST = 2  # a tile's own aspect ratio, likewise
USUAL_TILES = 16  # at most, unless the user asks for more
STRIDE = 7 / 8  # of a tile's side: what the edge of one tile cuts, its neighbour sees whole

Shapes = Sequence[tuple[float, float]]  # the images' widths and heights


def size_for(shapes: Shapes) -> int:
    side = median(math.sqrt(width * height) for width, height in shapes)
    return min(max(LEAST_SIZE, round(ENLARGING * side)), LARGEST_SIZE)


@dataclass(frozen=True)
class Tiling:
    """The tiles of a typical image, whose longer side is `aspect` times its shorter.

    Any other image has as many across its shorter side, and more or fewer along the longer. So the
    same picture looks the same at any resolution.
    """

    size: int
    across: int
    along: int
    aspect: float

    @classmethod
    def of(cls, shapes: Shapes, size: int, tiles: int | None = None) -> "Tiling":
        """With as near to `tiles` as a grid allows, or else with as many as keep the detail."""
        short, aspect = median(map(min, shapes)), median(max(s) / min(s) for s in shapes)
        reach = min(SHRINKING * size, WIDEST * short)  # of a tile, in the image's pixels
        across, along = (max(1, round(side / reach)) for side in (short, short * aspect))
        if tiles or across * along > USUAL_TILES:
            tiles = tiles or USUAL_TILES
            across = max(1, min(round(math.sqrt(tiles / aspect)), math.isqrt(tiles)))
            along = min(tiles // across, round(across * aspect))
        return cls(size, across, along, aspect)

    @property
    def stride(self) -> int:
        return round(STRIDE * self.size)

    def sides(self, width: int, height: int) -> tuple[int, int]:
        """The width and height at which whole tiles cover such an image."""
        along = round(self.along * max(width / height, height / width) / self.aspect)
        along = min(max(along, self.across), MOST_TILES // self.across)
        short, long = (self.size + (count - 1) * self.stride for count in (self.across, along))
        return (long, short) if width >= height else (short, long)

    def cut(self, pixels: Tensor) -> Tensor:
        """An image (H, W, C) with such `sides` → (rows, columns, size, size, C)."""
        tiles = pixels.unfold(0, self.size, self.stride).unfold(1, self.size, self.stride)
        return tiles.movedim(2, -1)


def stitched(maps: Tensor) -> Tensor:
    """The tiles' maps (rows, columns, h, w) → one map of the image, averaged where they overlap."""
    rows, columns, side, _ = maps.shape
    stride = round(STRIDE * side)
    whole = side + (rows - 1) * stride, side + (columns - 1) * stride
    both = torch.stack([maps, torch.ones_like(maps)]).flatten(3).flatten(1, 2).mT
    total, count = F.fold(both, whole, side, stride=stride)[:, 0]
    return total / count
