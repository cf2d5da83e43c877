"""Draws each view's crop, colours, blur and flip. The kernel in ops/augment.py applies them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dnc_ext.ops import augment as op

WIDEST_ASPECT = 4 / 3
CROP_ATTEMPTS = 10
BLUR_SIGMAS = (0.1, 2.0)


@dataclass(frozen=True)
class Augmentation:
    min_crop: float  # the smallest share of an image's area that a view keeps
    jitter: float  # brightness, contrast and saturation change by a factor within 1 ± this
    flip: bool = True  # left to right, half of the time
    rotate: bool = False  # by 0 to 3 quarter turns; the step does that, after the kernel
    grey: float = 0.0  # probability
    blur: float = 0.0  # probability

    def draw(self, rng: np.random.Generator, views: int, size: int) -> Tensor:
        """(views, COLUMNS): independent choices for each view of a size×size image."""
        draws = np.empty((views, op.COLUMNS), np.float32)
        draws[:, op.CROP] = self._crops(rng, views, size)
        draws[:, op.FLIP] = rng.random(views) < 0.5 * self.flip
        draws[:, op.GREY] = rng.random(views) < self.grey
        draws[:, op.SIGMA] = rng.uniform(*BLUR_SIGMAS, views) * (rng.random(views) < self.blur)
        draws[:, op.JITTER] = rng.random((views, 3)).argsort()
        draws[:, op.FACTOR] = rng.uniform(1 - self.jitter, 1 + self.jitter, (views, 3))
        return torch.from_numpy(draws)

    def _crops(self, rng: np.random.Generator, views: int, size: int) -> np.ndarray:
        """As torchvision draws them: the first attempt that fits, or else the whole image."""
        area = size**2 * rng.uniform(self.min_crop, 1, (views, CROP_ATTEMPTS))
        aspect = WIDEST_ASPECT ** rng.uniform(-1, 1, (views, CROP_ATTEMPTS))
        sides = np.sqrt(np.stack([area / aspect, area * aspect], -1)).round()
        sides = np.concatenate([sides, np.full((views, 1, 2), size)], 1).astype(np.int64)
        fits = ((sides >= 1) & (sides <= size)).all(-1)
        chosen = sides[np.arange(views), fits.argmax(1)]
        return np.concatenate([rng.integers(size - chosen + 1), chosen], 1)


def rotate(views: Tensor, quarters: Tensor) -> Tensor:
    """Turns each square view (3, h, h) by its own number of quarter turns."""
    for turn in 1, 2:
        chosen = (quarters & turn).bool()[:, None, None, None]
        views = torch.where(chosen, views.rot90(turn, (2, 3)), views)
    return views.contiguous(memory_format=torch.channels_last)


def turn_hue(views: Tensor, turns: Tensor, affine: Tensor) -> Tensor:
    """Moves each finished view (3, h, w) round the colour wheel by its share of a full turn."""
    if views.shape[1] != 3:
        return views
    scale, shift = affine[:, :, None, None]
    colours = (views - shift) / scale
    high, brightest = colours.max(1, keepdim=True)
    chroma = high - colours.amin(1, keepdim=True)
    lean = (colours.roll(-1, 1) - colours.roll(-2, 1)).gather(1, brightest)
    sixths = 2 * brightest + lean / chroma.clamp_min(1e-12) + 6 * turns[:, None, None, None]
    phase = (sixths + torch.arange(5, 0, -2, device=views.device)[:, None, None]) % 6
    colours = high - chroma * torch.minimum(phase, 4 - phase).clamp(0, 1)
    return (colours * scale + shift).to(views.dtype, memory_format=torch.channels_last)
