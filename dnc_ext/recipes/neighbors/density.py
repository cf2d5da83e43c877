"""How crowded each image's surroundings are, so that a common class does not drown the others."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.recipes.neighbors.graph import CHUNK_VALUES, Links

WALK_STEPS, WALKERS = 8, 128
BANDWIDTH = 0.2  # in cosine distance, for rows that are centred
SAMPLE_IMAGES = 2048  # of a large set, to count the crowding by
MOST_WEIGHT = 16  # times the median: an outlier is no class
RARE_QUANTILE = 0.85  # of the weights: the middle of the rare classes, if one class is common
EVEN_RATIO, SKEWED_RATIO = 3.5, 6  # of that quantile to the median, in `skew_of`
SHARPNESS, LEAST_SHARP = 3, 1 / 32  # without a floor, a tight common class would never be drawn


def rarity(output: Tensor, links: Links) -> Tensor:
    """(N,) that sum to 1: a first guess at weights that would make all classes equally common.

    Centring spreads a common class over the whole sphere, so this uses two signs that need none. A
    tight class shows in the raw output. A loose one shows in the graph, whatever its spread. Both
    are noisy, so the root goes half of the way.
    """
    weights = _bounded(_meeting(links, output) / _raw_crowding(output, output))
    return F.normalize(weights.sqrt(), p=1, dim=0)


def evening(vectors: Tensor) -> Tensor:
    """(N,) that sum to 1: the inverse of each centred unit row's `crowding`."""
    return _bounded(1 / _crowding(vectors, vectors, BANDWIDTH))


def skew_of(weights: Tensor, links: Links, rows: Tensor | slice) -> float:
    """From 0 to 1: how surely most of `rows` are in large crowds, and many in small ones."""
    rareness = (weights * _meeting(links, weights))[rows]
    ratio = (_rare_level(rareness) / rareness.median()).item()
    return min(max((ratio - EVEN_RATIO) / (SKEWED_RATIO - EVEN_RATIO), 0.0), 1.0)


def sharpened(weights: Tensor, skew: float) -> Tensor:
    """A common class spreads out, and so seems less crowded than it is. The rarest count alike."""
    sharp = ((weights / _rare_level(weights)) ** SHARPNESS).clamp(LEAST_SHARP, 1)
    return weights.lerp(F.normalize(sharp, p=1, dim=0), skew)


def well_spread(output: Tensor, count: int) -> list[int]:
    """A fixed draw of `count` rows, in which rare kinds are as likely as common ones."""
    random = torch.Generator().manual_seed(0)
    sample = output[torch.randperm(len(output), generator=random)[:SAMPLE_IMAGES]]
    weights = _bounded(1 / _raw_crowding(output, sample)).cpu()
    return torch.multinomial(weights, count, generator=random).sort().values.tolist()


def _raw_crowding(output: Tensor, others: Tensor) -> Tensor:
    others = F.normalize(others)
    distance = (1 - others.mean(0).square().sum()).clamp_min(1e-3)  # the mean of all pairs
    return 1 + _crowding(output, others, BANDWIDTH * distance)  # an outlier may be near none


def _crowding(rows: Tensor, others: Tensor, bandwidth: float | Tensor) -> Tensor:
    """(N,): a soft count of the unit rows `others` near each row."""
    parts = map(F.normalize, rows.split(max(1, CHUNK_VALUES // len(others))))
    return torch.cat([(part @ others.T).sub_(1).div_(bandwidth).exp_().sum(1) for part in parts])


def _meeting(links: Links, like: Tensor) -> Tensor:
    """(N,): the chance that two random walks from a row meet, which is one over the size of its
    community. It is what is left of noise after averaging along the links."""
    degree = links.gather(like.new_ones(len(like), 1))
    noise = torch.randn(len(like), WALKERS, generator=torch.Generator().manual_seed(0))
    noise = noise.to(like) / degree.sqrt()
    for _ in range(WALK_STEPS):
        noise = links.gather(noise) / degree
    return noise.square().mean(1)


def _rare_level(values: Tensor) -> Tensor:
    """Their RARE_QUANTILE. `torch.quantile` ranks in float64, which MPS lacks."""
    return values.sort().values[round(RARE_QUANTILE * (len(values) - 1))]


def _bounded(weights: Tensor) -> Tensor:
    return F.normalize(weights.clamp(max=MOST_WEIGHT * weights.median()), p=1, dim=0)
