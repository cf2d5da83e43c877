"""The principal components of a description, which the teacher and the read-out start from."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dnc_ext.models.read_out import standardised

DEVIATION_FLOOR = 0.1  # of a part's mean deviation: a nearly dead channel would be loud noise
NEGLIGIBLE = 1e-3  # a singular value that is only rounding, for rows of unit length


class Components(NamedTuple):
    """Of N images with S values each."""

    mean: Tensor  # (S,)
    deviation: Tensor  # (S,)
    projection: Tensor  # (S, k) from `standardised` rows
    centre: Tensor  # (k,)
    values: Tensor  # (N, k), centred
    spread: Tensor  # (k,) the singular values, largest first

    @property
    def scales(self) -> Tensor:
        """Half-way to equal variances. The largest components are often light or viewpoint, and
        the smallest noise, so neither extreme serves as well."""
        return self.spread.rsqrt()


def components_of(parts: Sequence[Tensor], weights: Sequence[float], count: int) -> Components:
    """Up to `count`, of parts (N, c) on the CPU, each of which has its weight in a similarity."""
    mean = torch.cat([part.mean(0) for part in parts])
    sizes = [part.abs().max().clamp_min(1e-30) for part in parts]  # or a square could overflow
    deviations = [size * (part / size).std(0) for part, size in zip(parts, sizes, strict=True)]
    deviation = torch.cat([each + DEVIATION_FLOOR * each.mean() for each in deviations])
    deviation = deviation.where(deviation > 0, 1)
    widths = torch.tensor([part.shape[1] for part in parts])
    scales = (torch.tensor(weights) / sum(weights)).sqrt().repeat_interleave(widths)
    rows = standardised(parts, mean, deviation).mul_(scales)
    rows -= (centre := rows.mean(0))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        _, spread, axes = torch.svd_lowrank(rows, min(count + count // 4, *rows.shape), niter=3)
    count = max(1, min(count, int((spread > NEGLIGIBLE).sum())))
    axes, spread = axes[:, :count], spread[:count].clamp_min(NEGLIGIBLE)
    return Components(mean, deviation, axes * scales[:, None], centre @ axes, rows @ axes, spread)
