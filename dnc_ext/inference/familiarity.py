"""How little an image resembles the labeled ones. docs/results.md has the measurements."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.inference.feature_rows import ROWS
from dnc_ext.inference.folds import cells_of, units_per_class

LIMIT = 0.5  # the score past which an image resembles no labeled one
KEPT = 0.95  # the share of a labeled class's images that should stay below it
CELLS = 8  # a side, for `structure_of`
NOISE, NOISE_MARGIN = 0.05, 0.75  # noise has less structure than this, and than the support by this
MAX_VALUES = 2**24  # of similarities at a time


def structure_of(x: Tensor) -> Tensor:
    """(N, C, H, W) → (N,): the share of an image's variance that is left on a coarse grid.

    It is 0 for one colour alone, about 0.02 for noise, and 0.1 to 0.9 for most scenes. Features
    cannot stand in for it: a model that was adapted on tiles takes a black frame for calm water.
    """
    x = (x - x[:, :, :1, :1]).float()  # so that one colour is exactly 0
    coarse = F.adaptive_avg_pool2d(x, min(max(x.shape[-1] // CELLS, CELLS // 2), CELLS))
    whole = (x - coarse.mean((2, 3), keepdim=True)).square_().mean((1, 2, 3))
    share = coarse.var((2, 3), correction=0).mean(1) / whole
    return torch.where(whole > 0, share.clamp(min=1e-9), 0)


def is_featureless(structure: Tensor, support: Tensor) -> Tensor:
    """Whether each is blank or noise, as no image of the support is, by their `structure_of`."""
    least = (NOISE_MARGIN * support).where(support > 0, NOISE).min().clamp(max=NOISE)
    return torch.where(structure > 0, structure < least, support.all())


@torch.autocast("cpu", enabled=False)
def fit_unfamiliarity(
    support: Tensor, labels: Tensor, units: Tensor | None = None
) -> Callable[[Tensor], Tensor]:
    """Scores features from 0 to 1, by the cosine to the nearest class mean and labeled images.

    Means serve a few labels best, and neighbours a class of several looks. `LIMIT` is the distance
    that few labeled images have from the others, which makes it a conformal threshold. Those of
    an image's own unit do not count as others: no new image will lie so near.
    """
    units = torch.arange(len(labels)) if units is None else units
    known = F.normalize(support)
    sums = torch.zeros(int(labels.max()) + 1, known.shape[1]).index_add_(0, labels, known)
    means, step = F.normalize(sums), min(ROWS, MAX_VALUES // len(known) + 1)
    counts = labels.bincount()

    def distances(to_means: Tensor, to_images: Tensor, hidden: Tensor | None = None) -> Tensor:
        cosines, nearest = to_images.topk(2)
        first = labels[nearest[:, 0]]
        gone = 0 if hidden is None else (hidden & (labels == first[:, None])).sum(1)
        only = counts[first] - gone < 2  # the second would be of another class
        return (2 - to_means.amax(1) - cosines[:, 0].where(only, cosines.mean(1))).clamp(min=0)

    # A class's only unit says how far the classes lie apart, so it counts only if all do.
    alone, usual = units_per_class(labels, units)[labels] == 1, []
    cells = cells_of(labels, units)
    mates = torch.zeros_like(known).index_add_(0, cells, known)
    for held in (alone if alone.all() else ~alone).nonzero()[:, 0].split(step):
        rows, own = known[held], labels[held]
        rest = F.cosine_similarity(rows, sums[own] - mates[cells[held]])
        rest, hidden = rest.masked_fill(alone[held], -1), units[held, None] == units
        to_means = (rows @ means.T).scatter_(1, own[:, None], rest[:, None])
        usual.append(distances(to_means, (rows @ known.T).masked_fill_(hidden, -1), hidden))
    limit = torch.cat(usual).quantile(KEPT).clamp(min=1e-4)

    @torch.autocast("cpu", enabled=False)
    def scores(features: Tensor) -> Tensor:
        units = map(F.normalize, features.split(step))
        found = torch.cat([distances(rows @ means.T, rows @ known.T) for rows in units])
        return found / (found + limit)

    return scores
